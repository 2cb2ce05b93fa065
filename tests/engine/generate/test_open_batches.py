"""Rows that join and leave a batch get the replies that they get alone."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests import runs, tiny_models
from tests.recordings import read_rows
from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.listening import joined_vectors
from ultravox.engine.generate import open_batches
from ultravox.engine.generate.decoding import Decoding
from ultravox.engine.generate.generation import generate
from ultravox.engine.generate.open_batches import open_batch
from ultravox.engine.generate.open_rows import OpenRow
from ultravox.engine.generate.prompts import Prompts
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.serving.chat_session import load_model


@dataclass
class Listener:
    leaves_after: int | None = None
    heard: int = 0
    errors: list = field(default_factory=list)

    def has_left(self):
        return self.leaves_after is not None and self.heard >= self.leaves_after

    def hear(self, row):
        self.heard += 1

    def fail(self, error):
        self.errors.append(error)


def runner_of(family, rows, folder, data_type="float32"):
    run = runs.train(folder, rows, text_model=tiny_models.llm(family), do_train=False)
    return load_model(str(run), "cpu", data_type)[0]


@pytest.fixture(scope="module")
def llama(rows, tmp_path_factory):
    return runner_of("llama", rows, tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def case(runner, before, clip=0, after=(5,), listener=None, scale=1.0, **decoding):
    """A row whose clip is one of a few, and a function that gives its reply alone."""
    width = joined_vectors(runner, []).shape[1]
    heard = scale * torch.randn(3 * bool(clip), width, generator=torch.Generator().manual_seed(clip))
    marks = [*before, *[-1 - clip] * len(heard), *after]
    prompts = Prompts([np.maximum(marks, AUDIO_ID)], heard.to(runner.model.dtype))
    chosen = Decoding(**{"max_new_tokens": 6} | decoding)
    row = OpenRow(runner, prompts, marks, chosen, listener or Listener())
    return row, lambda: generate(runner, None, prompts, chosen)[0]


def finish(batch, *rows):
    for row in rows:
        batch.add(row)
    while len(batch):
        batch.advance()


@pytest.mark.parametrize("family", tiny_models.FAMILIES_TO_RUN)
def test_rows_that_come_and_go_at_random_get_their_own_replies(family, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(open_batches, "_PROMPT_TOKENS_A_PASS", 50)
    runner, rng = runner_of(family, rows, tmp_path), random.Random(1)
    texts = [[rng.randrange(3, 300) for _ in range(126)] for _ in range(3)]
    batch, cases = open_batch(runner, 4, 200), []
    for number in range(14):
        before = rng.choice(texts)[: rng.choice([0, 4, 9, 60, 122, 126])]
        decoding = {"temperature": 1.0, "seeds": ((number,),), "repetition_penalty": 1.5} if number % 4 == 0 else {}
        listener = Listener(rng.choice([None, None, None, 0, 2]))
        while len(batch) == 4 or (len(batch) and rng.random() < 0.4):
            batch.advance()
        row, alone = case(runner, before, rng.randrange(3), [7], listener, max_new_tokens=rng.randint(1, 8), **decoding)
        batch.add(row)
        cases.append((row, alone, listener))
    finish(batch)
    for row, alone, listener in cases:
        assert (row.reply, listener.errors) == (alone()[: listener.leaves_after], [])


def test_a_shared_prefix_is_computed_once_and_a_row_joins_without_waiting(llama):
    batch, text, passes = open_batch(llama, 4, 500), list(range(10, 110)), []
    first, second, same_clip, late = (case(llama, text, clip, max_new_tokens=20)[0] for clip in (1, 2, 1, 3))
    layer = llama.model.language_model.base_model.layers[0]
    with layer.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1])):
        for row in (first, second, same_clip):
            batch.add(row)
        batch.advance()
        batch.add(late)
        batch.advance()
    assert passes == [104 + 4 + 1, 3 + 4]
    assert [(row.computed, len(row.reply)) for row in (first, second, same_clip, late)] == [
        (104, 2),
        (4, 2),
        (1, 2),
        (4, 1),
    ]


@pytest.mark.parametrize(
    ("fault", "kind"), [({"scale": torch.nan}, FloatingPointError), ({"after": [10**6]}, IndexError)]
)
def test_a_prompt_that_breaks_a_pass_harms_no_row_that_runs_joins_with_it_or_comes_later(llama, fault, kind):
    batch, listener = open_batch(llama, 4, 200), Listener()
    running, before, beside, later = cases = [case(llama, range(10, 10 + length), 2) for length in (3, 6, 20, 40)]
    batch.add(running[0])
    batch.advance()
    finish(batch, before[0], case(llama, range(10, 40), 1, listener=listener, **fault)[0], beside[0])
    finish(batch, later[0])
    assert [row.reply for row, _ in cases] == [alone() for _, alone in cases]
    assert [type(error) for error in listener.errors] == [kind]


def test_in_sixteen_bits_passes_have_few_shapes_and_a_learnt_reply_holds(overfitted):
    runner, processor = load_model(str(overfitted[0]), "cpu", "bfloat16")
    text = processor.chat.render([{"role": "user", "content": DEFAULT_PROMPT}])
    prompts = Prompts.of(runner, processor(text, [overfitted[1].replace("rows.jsonl", "3.wav")]))
    row, passes = OpenRow(runner, prompts, prompts.rows[0].tolist(), Decoding(12), Listener()), []
    layer = runner.model.language_model.base_model.layers[0]
    with layer.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1])):
        finish(open_batch(runner, 2, 100), row)
    assert processor.chat.decode(row.reply[:-1]) == read_rows(overfitted[1])[3]["text"]
    assert passes[0] % 16 == 0
