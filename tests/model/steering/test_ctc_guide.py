"""CTC's part in decoding: its sums against all paths counted one by one, and a model that it holds to the audio."""

import itertools
import logging
import math

import numpy as np
import pytest
import torch
import transformers

from tests import answering, runs, tiny_models
from tests.recordings import manifest, read_rows, write_rows
from tests.serving.servers import audio, serving, user, wav
from ultravox import UltravoxModel, UltravoxProcessor, api
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.input_errors import InputError
from ultravox.model.pipeline import UltravoxPipeline
from ultravox.model.steering import ctc_guide
from ultravox.model.steering.ctc_guide import Paths
from ultravox.model.steering.ctc_scores import TokenDirections

# The LLM does not train with the projector, so CTC alone knows what is said.
GUIDED = {"alignment_config": {"steps": 500, "batch_size": 8, "lr": 0.01, "weight": 0.3}, "ctc_guide": 3.0}
GUIDED |= {
    "max_steps": 1,
    "lr": 0,
    "stack_factor": 2,
    "projector_hidden_size": 128,
}


@pytest.mark.parametrize("seed", range(5))
def test_paths_add_up_to_every_alignment_counted_alone(seed):
    rng = np.random.default_rng(seed)
    chances = torch.from_numpy(rng.normal(size=(5, 3)) * 2).log_softmax(1)
    spelled = {}
    for path in itertools.product(range(3), repeat=5):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        spelled[labels] = spelled.get(labels, 0) + chances[range(5), path].sum().exp().item()

    def begins(start):
        return sum(chance for labels, chance in spelled.items() if labels[: len(start)] == start)

    paths, written = Paths.of_nothing(chances[:, 0]), ()
    for label in rng.integers(1, 3, 3).tolist():
        following = paths.scores([1, 2], chances[:, 1:]).exp().tolist()
        assert following == pytest.approx([begins((*written, one)) for one in (1, 2)], rel=1e-6)
        paths, written = paths.followed_by(label, chances[:, label], chances[:, 0]), (*written, label)
        assert math.exp(paths.score) == pytest.approx(begins(written), rel=1e-6)
        assert paths.either[-1].exp().item() == pytest.approx(spelled[written], rel=1e-6)


def test_a_token_that_ctc_never_learnt_is_heard_by_its_likeness_but_never_in_a_blank():
    blank, word, other = torch.eye(3)
    half = torch.stack([blank, word, other, word + 0.1 * other, blank + 0.1 * other])
    tokens = TokenDirections(torch.cat([half, -half]).__getitem__, 10)
    clip = ctc_guide._Clip(torch.stack([blank, word, blank]), tokens, half[:3], {0, 1, 2})
    [(labels, found)] = clip.scores({token: (token,) for token in (1, 2, 3, 4)})
    scores = {(label,): score for label, score in zip(labels, found.tolist(), strict=True)}
    assert min(scores[1,], scores[3,]) > -0.1 and max(scores[2,], scores[4,]) < -8


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return manifest(tmp_path_factory.mktemp("rows"))


def llm_that_knows_the_words(folder):
    """It answers anything with some of the words, at random. So the right one is among its likeliest tokens."""
    tokenizer, rng = tiny_models.tokenizer(), np.random.default_rng(0)
    llm = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models.save_llm(folder, hidden_size=128, initializer_range=0.05)
    )
    optimizer = torch.optim.Adam([weight for name, weight in llm.named_parameters() if "embed" not in name], 3e-3)
    for _ in range(150):
        replies = [
            f"assistant\n{' '.join(rng.choice(tiny_models.WORDS, rng.integers(1, 6)))}<|im_end|>" for _ in range(8)
        ]
        batch = tokenizer(replies, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        prompts = torch.from_numpy(rng.integers(3, len(tokenizer), (8, 12)))
        llm(
            torch.cat([prompts, batch["input_ids"]], 1), labels=torch.cat([prompts * 0 - 100, labels], 1)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    llm.generation_config = transformers.GenerationConfig(eos_token_id=2)
    llm.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def trained(rows, tmp_path_factory):
    llm = llm_that_knows_the_words(tmp_path_factory.mktemp("llm"))
    return runs.train(tmp_path_factory.mktemp("guided"), rows, text_model=llm, **GUIDED)


def written_by(model, rows, folder, **keys):
    keys |= {"eval_max_tokens": 24, "device": "cpu", "data_type": "float32", "eval_batch_size": 5}
    api.evaluate(model=str(model), eval_sets=[str(rows)], output_dir=str(folder), **keys)
    return [row["prediction"] for row in read_rows(folder / "predictions.jsonl")]


def unspaced(text):
    """CTC hears no spaces, so they are the LLM's own work."""
    return "".join(text.split())


def test_the_guide_has_an_llm_that_cannot_listen_write_what_is_said(trained, rows, tmp_path):
    def right(name, **keys):
        pairs = zip(written_by(trained, rows, tmp_path / name, **keys), read_rows(rows), strict=True)
        return sum(unspaced(text) == unspaced(row["text"]) for text, row in pairs)

    assert right("without", ctc_guide=0) <= 2
    assert right("with") >= 12


def test_every_use_of_the_model_is_guided_alike_and_only_when_asked_for_a_transcript(trained, rows, tmp_path):
    written = written_by(trained, rows, tmp_path)[:3]
    clips = [read_audio(rows.replace("rows.jsonl", row["audio"])) for row in read_rows(rows)[:3]]
    model, processor = UltravoxModel.from_pretrained(trained), UltravoxProcessor.from_pretrained(trained)
    pipeline = UltravoxPipeline(model, processor=processor)
    requests = [{"audio": one, "sampling_rate": 16000} for one in clips]
    earlier = [{"role": "user", "content": "<|audio|>"}, {"role": "assistant", "content": "go"}]
    others = [requests[1] | {"prompt": "Answer: <|audio|>"}, requests[0] | {"audio": clips[:2], "turns": earlier}]
    asked, later, *replies = pipeline([*others, *requests], max_new_tokens=24, batch_size=5)
    assert replies == written
    assert later == written[1] != written[0]
    searched = pipeline(requests, max_new_tokens=24, num_beams=2, batch_size=3)
    assert list(map(unspaced, searched)) == list(map(unspaced, written))
    assert pipeline(requests, max_new_tokens=24, num_beams=2, batch_size=1) == searched
    assert pipeline(others[0], max_new_tokens=24, ctc_guide=0) == asked != written[1]
    session = answering.session(*answering.loaded(trained), max_new_tokens=24)
    assert "".join(session.reply(None, clips[:1])) == written[0]
    with serving(trained) as server:
        assert server.words(user(audio(wav(clips[0], "FLOAT"))), max_tokens=24) == written[0]


def test_a_run_that_would_not_keep_the_guide_true_says_so_and_saves_none(trained, rows, tmp_path, caplog):
    answers = [row | {"audio": rows.replace("rows.jsonl", row["audio"]), "response": "go"} for row in read_rows(rows)]
    short = GUIDED | {"max_steps": 1, "alignment_config": {"steps": 1, "weight": 0.3}}
    cases = [
        (rows, {"model_load_dir": trained, "max_steps": 1}, "without CTC"),
        (rows, short | {"alignment_config": {"steps": 1}}, "without CTC"),
        (write_rows(tmp_path / "answers.jsonl", answers), short, "do not answer"),
    ]
    for place, (own, keys, reason) in enumerate(cases):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            folder = runs.train(tmp_path / str(place), own, **keys)
        assert reason in caplog.text
        assert UltravoxProcessor.from_pretrained(folder).config.ctc_guide == 0
    with pytest.raises(InputError, match="trained without it"):
        written_by(folder, rows, tmp_path / "scores", ctc_guide=1)
