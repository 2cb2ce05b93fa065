"""Rows that join and leave a batch get the replies that they get alone, from the model's plain forward."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from tests import answering, runs, tiny_models
from tests.recordings import read_rows
from ultravox.engine.generate.choosing import choose_next
from ultravox.engine.generate.responder import drain, scheduler_for
from ultravox.engine.generate.rows import Row
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.request import Options, PreparedRequest, Request, padded_inputs
from ultravox.model.steering.penalties import RepetitionPenalty
from ultravox.model.steering.protocol import Steering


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
    return answering.loaded(run, data_type)[0]


@pytest.fixture(scope="module")
def llama(rows, tmp_path_factory):
    return runner_of("llama", rows, tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@dataclass
class Guessing(Steering):
    """It drafts the right reply, but for the tokens at the `wrong` places."""

    right: list
    wrong: set

    def steer(self, reply, scores):
        pass

    def draft(self, reply):
        return [token + (place in self.wrong) for place, token in enumerate(self.right)][len(reply) :]


def alone(runner, request):
    """With the whole sequence read afresh for each token, and no store."""
    row, model = Row(request), runner.model
    while not row.has_ended:
        so_far = PreparedRequest(request.marks + row.reply, request.vectors, request.options)
        with runner.stock_attention(model.language_model):
            choose_next([row], model.forward_from(padded_inputs(model, [so_far])["embeddings"], None).logits[:, -1])
    return row.reply


def case(runner, before, clip=0, after=(5,), listener=None, scale=1.0, steering=(), **options):
    """A row whose clip is one of a few."""
    width = runner.model.multi_modal_projector.text_width
    heard = scale * torch.randn(3 * bool(clip), width, generator=torch.Generator().manual_seed(clip))
    options = Options(**{"max_new_tokens": 6, "stop_ids": runner.model.stop_ids} | options)
    request = PreparedRequest([*before, *[-1 - clip] * len(heard), *after], heard, options, list(steering))
    return Row(request, listener or Listener())


@pytest.mark.parametrize("family", tiny_models.FAMILIES_TO_RUN)
def test_rows_that_come_and_go_at_random_get_their_own_replies_whatever_is_drafted(family, rows, tmp_path):
    runner, rng = runner_of(family, rows, tmp_path), random.Random(1)
    texts = [[rng.randrange(3, 300) for _ in range(126)] for _ in range(3)]
    batch, cases = scheduler_for(runner, 4, 50), []
    for number in range(16):
        before = rng.choice(texts)[: rng.choice([0, 4, 9, 60, 122, 126])]
        sampled = {"temperature": 1.0, "seed": (number,), "steering": [RepetitionPenalty(1.5, before)]}
        options = {"max_new_tokens": rng.randint(1, 8)} | (sampled if number % 4 == 0 else {})
        row = case(runner, before, rng.randrange(3), [7], Listener(rng.choice([None, None, None, 0, 2])), **options)
        cases.append((row, wanted := alone(runner, row.request)))
        if number % 3:
            row.request.steering.append(Guessing(wanted, set(rng.sample(range(10), 2))))
        while len(batch) == 4 or (len(batch) and rng.random() < 0.4):
            batch.step()
        batch.add(row)
    drain(batch, [])
    for row, wanted in cases:
        assert (row.reply, row.listener.errors) == (wanted[: row.listener.leaves_after], [])


def test_a_right_draft_is_checked_in_the_pass_that_reads_the_prompt(llama):
    row, batch = case(llama, range(10, 30), 1, max_new_tokens=12), scheduler_for(llama, 1)
    row.request.steering.append(Guessing(wanted := alone(llama, row.request), set()))
    batch.add(row)
    batch.step()
    assert row.reply == wanted and len(wanted) == 12


def test_conversations_that_take_turns_each_keep_their_slot_as_the_store_grows_and_shrinks(llama):
    batch, talks = scheduler_for(llama, 3), [list(range(10, 130)), list(range(130, 250))]
    for turn in range(3):
        for talk in talks:
            drain(batch, [row := case(llama, talk)])
            assert (row.reply, row.computed) == (alone(llama, row.request), 2 if turn else 121)
            talk += [5, *row.reply]
    for length in (700, 3):
        drain(batch, [row := case(llama, [9] * length)])
        assert row.reply == alone(llama, row.request)


def test_a_shared_prefix_is_computed_once_and_a_row_joins_without_waiting(llama):
    batch, text, passes = scheduler_for(llama, 4), list(range(10, 110)), []
    first, second, same_clip, late = (case(llama, text, clip, max_new_tokens=20) for clip in (1, 2, 1, 3))
    layer = llama.model.language_model.base_model.layers[0]
    with layer.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1])):
        for row in (first, second, same_clip):
            batch.add(row)
        batch.step()
        batch.add(late)
        batch.step()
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
    batch, listener = scheduler_for(llama, 4), Listener()
    running, before, beside, later = cases = [case(llama, range(10, 10 + length), 2) for length in (3, 6, 20, 40)]
    batch.add(running)
    batch.step()
    drain(batch, [before, case(llama, range(10, 40), 1, listener=listener, **fault), beside])
    drain(batch, [later])
    assert [row.reply for row in cases] == [alone(llama, row.request) for row in cases]
    assert [type(error) for error in listener.errors] == [kind]


def test_in_sixteen_bits_passes_have_few_shapes_and_a_learnt_reply_holds(overfitted):
    (runner, processor), passes = answering.loaded(overfitted[0], "bfloat16"), []
    request = Request(waveforms=[read_audio(overfitted[1].replace("rows.jsonl", "3.wav"))])
    layer = runner.model.language_model.base_model.layers[0]
    with layer.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1])):
        assert answering.replies(runner, processor, [request])[0].text == read_rows(overfitted[1])[3]["text"]
    assert passes[0] % 16 == 0
