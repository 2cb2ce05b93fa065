"""Every door prepares a request in one way."""

import json
import shutil

import pytest
import torch

from tests import answering, runs
from tests.recordings import read_rows, write_rows
from tests.serving.servers import audio, serving, user, wav
from ultravox import UltravoxConfig, UltravoxModel, UltravoxPipeline, UltravoxProcessor, api, infer
from ultravox.engine.generate.responder import Responder
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError
from ultravox.model.request import Request
from ultravox.runtime.ranks import Ranks
from ultravox.training.setup.preparation import prepare


def pipeline_of(folder):
    return UltravoxPipeline(UltravoxModel.from_pretrained(folder), processor=UltravoxProcessor.from_pretrained(folder))


def clips_and_texts(manifest):
    return [(read_audio(manifest.replace("rows.jsonl", row["audio"])), row["text"]) for row in read_rows(manifest)]


def test_a_published_checkpoint_stops_at_its_end_of_turn_through_every_door(overfitted, tmp_path, capsys):
    exported = api.export(model=[str(overfitted[0])], output_dir=str(tmp_path / "published"))
    config = json.loads((file := tmp_path / "published/config.json").read_text())
    config["text_config"]["eos_token_id"] = 0  # as a base model's, which no chat ends in
    file.write_text(json.dumps({key: config[key] for key in config.keys() - {"stop_token_ids", "format_version"}}))
    pipeline, (clip, text) = pipeline_of(exported), clips_and_texts(overfitted[1])[3]
    assert pipeline.model.stop_ids == [0]
    assert pipeline(clip) == text
    infer.main(["--model", exported, "--audio", overfitted[1].replace("rows.jsonl", "3.wav")])
    assert capsys.readouterr().out == text + "\n"
    with serving(exported) as server:
        assert server.words(user(audio(wav(clip)))) == text


def test_the_processor_and_the_pipeline_take_clips_as_the_original_does(overfitted):
    pipeline, ((first, text), (second, _), *_) = pipeline_of(overfitted[0]), clips_and_texts(overfitted[1])
    processor, two = pipeline.processor, "<|audio|> up <|audio|>"
    for given, wanted in [
        (processor(two, audio=[first, second]), processor(two, audios=[first, second])),
        (processor("<|audio|>", first), processor("<|audio|>", audios=[first])),
    ]:
        torch.testing.assert_close(dict(given), dict(wanted), rtol=0, atol=0)
    assert pipeline({"audio": first, "prompt": DEFAULT_PROMPT.removesuffix(" <|audio|>")}) == text


def test_a_model_is_saved_in_a_format_that_older_readers_refuse_and_refuses_a_newer(overfitted, tmp_path):
    config = json.loads((overfitted[0] / "config.json").read_text())
    assert (config["format_version"], config["task"]) == (2, "transcript")
    (shutil.copytree(overfitted[0], tmp_path / "newer") / "config.json").write_text(
        json.dumps(config | {"format_version": 3})
    )
    with pytest.raises(InputError, match="format version 3"):
        UltravoxConfig.read(str(tmp_path / "newer"))


def test_training_reads_the_prompt_that_a_caller_gets(rows, tmp_path):
    own = [row | {"audio": rows.replace("rows.jsonl", row["audio"])} for row in read_rows(rows)[:3]]
    asked = {"system": "go left", "prompt": "one <|audio|> two", "hot_words": ["up"], "response": "no"}
    manifest = write_rows(tmp_path / "rows.jsonl", [row | asked for row in own])
    prepared = prepare(runs.settings(runs.flags(tmp_path / "unused", manifest)), Ranks(torch.device("cpu")))
    student = prepared.maker.example(prepared.mix.sets[0].row(2)).student
    responder = Responder(*answering.loaded(runs.train(tmp_path / "run", manifest, max_steps=1)), 1)
    request = responder.preparer.check(Request(waveforms=[read_audio(own[2]["audio"])], hot_words=["up"]))
    assert responder.prepare(list(request))[0].ids.tolist() == student.ids[: student.targets[0]].tolist()
    assert responder.preparer.config.task == "reply"
