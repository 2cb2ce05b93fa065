"""Hints and hot words, with the real whisper-tiny, a tiny random LLM and the demo corpus's speech."""

import functools
import json
import re
import shutil

import jiwer
import numpy as np
import openai
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import answering, runs, tiny_models
from tests.answering import listen
from tests.chat_templates import TOOLS
from tests.demo_speech import CORPUS, WHISPER, samples
from tests.recordings import noise, read_rows, write_rows
from tests.serving.servers import audio, serving, user, wav
from ultravox import UltravoxModel, UltravoxProcessor, api, plan
from ultravox.engine.generate.responder import Responder
from ultravox.engine.loading.loader import load_runner
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import Cue, HintConfig
from ultravox.model.listening.hint_decoder import HintDecoder
from ultravox.model.listening.notes import in_lower_case, note_of, read_hot_words, with_notes
from ultravox.model.network.encoders import whisper_stretches
from ultravox.model.pipeline import UltravoxPipeline
from ultravox.model.request import Options, Request
from ultravox.model.steering.protocol import steered
from ultravox.model.steering.trust import HintTrust
from ultravox.training.batching.drawn_notes import NoteDrawer, WordPool
from ultravox.training.setup.feature_settings import HintSettings, HotWordSettings
from ultravox.training.setup.hint_setup import tool_terms
from ultravox.training.setup.identity import refuse_changes
from ultravox.training.setup.model_setup import set_up_model

HINTED = {"audio_model": WHISPER, "hint_config": {"enabled": True, "lowercase": True, "silence_secs": 3}}
SHORT = {"batch_size": 2, "max_steps": 3}


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    rows = [row | {"audio": str(CORPUS / row["audio"])} for row in read_rows(CORPUS / "test.jsonl")[:3]]
    rows[1]["hot_words"] = "Kitchen, <|im_end|>"
    return write_rows(tmp_path_factory.mktemp("spoken") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def trained(spoken, tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("hinted"), spoken, **HINTED, **SHORT, val_sets=spoken, val_steps=3)


@pytest.fixture(scope="module")
def loaded(trained):
    processor = UltravoxProcessor.from_pretrained(trained)
    return load_runner(processor.config, str(trained), torch.device("cpu")), processor


@pytest.fixture(scope="module")
def model(trained):
    return UltravoxModel.from_pretrained(trained)


def prepared(loaded, request):
    responder = Responder(*loaded, 1)
    return responder.prepare(list(responder.preparer.check(request)))[0]


def test_a_batch_of_hints_is_what_whispers_own_generate_writes_for_each_clip(model, loaded, spoken):
    processor = loaded[1]
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    tokenizer, terms = model.hint_decoder.tokenizer, [[], ["Kytchen", "Kamera"], ["ours"]]
    clips, wanted = [processor.features(samples(row)) for row in read_rows(spoken)], []
    for (chunk,), own in zip(clips, terms, strict=True):
        with torch.no_grad():
            frames = transformers.modeling_outputs.BaseModelOutput(
                model.config.encoder.encode(model.audio_tower, [chunk], None)[0][None]
            )
        earlier = {"prompt_ids": tokenizer.get_prompt_ids(", ".join(own) + ".", "pt")} if own else {}
        ids = whisper.generate(encoder_outputs=frames, task="transcribe", language="en", max_new_tokens=40, **earlier)
        wanted.append(tokenizer.decode(ids[0], skip_special_tokens=True).strip())
    hints = model.hints(clips, terms)
    assert hints[0] == wanted[0]
    # On the other two whisper-tiny goes round in a loop, which the hints are spared.
    assert hints[1:] == ["Check the Kytchen, Kamera.", "Sleep 10 hours."]
    assert all(own.startswith(f"{hint} {hint}") for hint, own in zip(hints[1:], wanted[1:], strict=True))


def test_hints_of_short_clips_are_right_and_noise_gets_an_empty_one(loaded, spoken):
    rows = read_rows(spoken)
    heard = listen(*loaded, [samples(rows[2]), np.zeros(1, np.float32), noise(32000)])
    assert heard[0].note == "\nTranscript: sleep 10 hours"
    # The LLM gets the clip's own frames, and none of the silence that Whisper's decoder needs.
    assert [len(clip.vectors) for clip in heard] == [-(-len(samples(rows[2])) // (320 * 8)), 1, 13]
    assert heard[2].transcript == ""


def test_the_tools_values_become_whispers_context_and_noise_still_gets_an_empty_hint(spoken, tmp_path, log):
    rooms = {"type": "array", "items": {"enum": ["Kytchen", "Kytchen_Kamera", 3, None]}}
    tools = [{"type": "function", "function": {"name": "check", "parameters": {"properties": {"rooms": rooms}}}}]
    rows = [row | {"tools": tools, "hot_words": None} for row in read_rows(spoken)]
    keys = HINTED | {"max_steps": 1, "batch_size": 1, "hint_config": {"enabled": True, "context": "tools"}}
    folder = runs.train(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows), **keys)
    processor, model = UltravoxProcessor.from_pretrained(folder), UltravoxModel.from_pretrained(folder)
    assert model.config.hint_config.context == "Kytchen Kamera."
    said, unsaid = model.hints([processor.features(samples(rows[1])), processor.features(noise(32000))])
    assert ("Kytchen" in said, unsaid) == (True, "")
    runs.train(tmp_path / "toolless", spoken, **keys)
    assert "Whisper gets no context" in log.text


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcdefgh"), max_size=4).map(" ".join)))
def test_the_terms_of_tools_hold_every_word_and_none_is_idle(values):
    terms = tool_terms([{"function": {"parameters": {"properties": {"enum": {"enum": values}}}}}], 100)
    assert set(terms) <= set(values) and set(" ".join(terms).split()) == set(" ".join(values).split())
    assert all(set(term.split()) - set(" ".join(terms[:place]).split()) for place, term in enumerate(terms))


def test_training_evaluate_and_the_pipeline_build_one_prompt_and_reply(trained, model, loaded, spoken, tmp_path):
    (runner, processor), rows = loaded, read_rows(spoken)
    text = processor.chat.render([{"role": "user", "content": "Write this: <|audio|> now"}])
    (clip,) = listen(runner, processor, [samples(rows[1])], terms := read_hot_words(rows[1]["hot_words"]))
    ids = prepared(loaded, Request([], [samples(rows[1])], "Write this: <|audio|> now", hot_words=terms)).ids
    plain = processor(with_notes(processor.chat, text, [(clip.note, False)]), [samples(rows[1])])["input_ids"][
        0
    ].numpy()
    assert (ids == plain)[ids != AUDIO_ID].all()
    assert "Terms: kitchen, <|im_end|>\nTranscript: " in clip.note
    assert list(ids).count(processor.tokenizer.eos_token_id) == 1  # the term is text, not a second end of turn

    pipeline = UltravoxPipeline(model, processor=processor)
    requests = [{"audio": samples(row), "sampling_rate": 16000, "hot_words": row.get("hot_words")} for row in rows]
    replies = {}
    for hints in (True, False):
        keys = {"eval_sets": [spoken], "eval_max_tokens": 6, "data_type": "float32", "hints": hints}
        api.evaluate(model=str(trained), output_dir=str(tmp_path / str(hints)), **keys)
        replies[hints] = [row["prediction"] for row in read_rows(tmp_path / str(hints) / "predictions.jsonl")]
        assert pipeline(requests, max_new_tokens=6, hints=hints, batch_size=3) == replies[hints]
    assert replies[True] != replies[False]


def test_validation_reads_the_hints_that_the_model_is_used_with(trained, model, loaded, spoken):
    (runner, processor), losses = loaded, []
    for row in read_rows(spoken):
        (clip,) = listen(runner, processor, [samples(row)])  # in training, only the LLM is told the hot words
        note = note_of(processor.config, clip.transcript, read_hot_words(row.get("hot_words")))
        text = processor.chat.render([{"role": "user", "content": DEFAULT_PROMPT}])
        inputs = processor(with_notes(processor.chat, text, [(note, False)]), [samples(row)])
        reply = torch.tensor(processor.chat.encode(row["text"] + "<|im_end|>"))
        inputs = dict(inputs) | {"input_ids": torch.cat([inputs["input_ids"], reply[None]], 1), "attention_mask": None}
        with torch.no_grad():
            logits = model(**inputs).logits[0, -len(reply) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, reply, reduction="none"))
    assert runs.figures(trained, "val_loss")[-1] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_a_clip_with_an_empty_hint_is_muted_in_training_and_in_every_use(spoken, tmp_path):
    quiet = [tmp_path / f"{seconds}.wav" for seconds in (2, 3)]
    for file in quiet:
        file.write_bytes(wav(noise(int(file.stem) * 16000), "FLOAT"))
    rows = [read_rows(spoken)[2], *({"audio": str(file), "text": ""} for file in quiet)]
    keys = HINTED | SHORT | {"hint_config": {"enabled": True, "mute_if_empty": True, "silence_secs": 3}, "val_steps": 3}
    keys |= {"alignment_config": {"steps": 1, "batch_size": 3, "weight": 0.3}}
    sets = [write_rows(tmp_path / f"{index}.jsonl", own) for index, own in enumerate([rows, rows[1:2]])]
    folder = runs.train(tmp_path / "run", sets[0], **keys, val_sets=sets[1])
    processor, model = UltravoxProcessor.from_pretrained(folder), UltravoxModel.from_pretrained(folder)
    runner = load_runner(processor.config, str(folder), torch.device("cpu"))
    clips = [samples(rows[0]), *(read_audio(file) for file in quiet)]
    heard = listen(runner, processor, clips)
    assert [bool(len(clip.vectors)) for clip in heard] == [True, False, False]
    assert all(len(clip.vectors) for clip in listen(runner, processor, clips, hints=False))

    turns, pipeline = [{"role": "user", "content": DEFAULT_PROMPT}], UltravoxPipeline(model, processor=processor)
    ids = prepared((runner, processor), Request(turns, clips[1:2])).marks
    requests = [{"audio": clip, "sampling_rate": 16000} for clip in clips]
    assert pipeline.preprocess(list(pipeline.preparer.check(Request(turns, clips[2:]))))[0].marks == ids
    with torch.no_grad():
        loss = -model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[processor.tokenizer.eos_token_id]
    assert runs.figures(folder, "val_loss")[-1] == pytest.approx(loss.item(), rel=1e-4)
    replies = answering.replies(
        runner, processor, [Request(turns, [one], options=Options(max_new_tokens=4)) for one in clips]
    )
    assert ["<|audio|>" in reply.prompt for reply in replies] == [True, False, False]
    assert pipeline(requests, max_new_tokens=4, batch_size=3) == [reply.text for reply in replies]
    with serving(folder) as server:
        assert server.words(user(audio(wav(clips[1], "FLOAT"))), max_tokens=4) == replies[1].text


def test_cached_hints_and_sharded_ranks_train_the_model_that_live_hints_do(trained, spoken, tmp_path, log):
    cached = HINTED | SHORT | {"cache_max_gb": 1, "cache_dir": tmp_path / "cache"}
    runs.train(tmp_path / "filling", spoken, **cached)
    assert "Caching 3 of 3 clips" in log.text
    # One rank's row may lack a hint while the other's needs none.
    runs.train_on_ranks(
        [runs.flags(tmp_path / "fsdp", spoken, **HINTED | SHORT | {"batch_size": 1, "backend": "fsdp"})]
    )
    for name in ("filling", "fsdp"):
        assert runs.figures(tmp_path / name) == pytest.approx(runs.figures(trained), rel=1e-3)


def test_a_full_cache_needs_no_decoding(spoken, tmp_path, monkeypatch):
    cached = HINTED | SHORT | {"cache_max_gb": 1, "cache_dir": tmp_path / "cache", "num_workers": 1}
    runs.train(tmp_path / "first", spoken, **cached)
    monkeypatch.setattr(HintDecoder, "__call__", None)
    runs.assert_same_bits(runs.train(tmp_path / "second", spoken, **cached), tmp_path / "first")


def test_hints_come_from_whispers_own_encoder_however_the_models_was_trained(loaded, spoken, tmp_path):
    tuned = {"r": 2, "lora_alpha": 64, "unfreeze_layers": ["conv1"]}
    runs.train(tmp_path, spoken, **HINTED, **SHORT, audio_model_lora_config=tuned, lr=1.0)
    processor, clips = UltravoxProcessor.from_pretrained(tmp_path), list(map(samples, read_rows(spoken)))
    runner, wanted = load_runner(processor.config, str(tmp_path), torch.device("cpu")), listen(*loaded, clips)
    assert [clip.transcript for clip in listen(runner, processor, clips)] == [clip.transcript for clip in wanted]
    plain = UltravoxModel.from_pretrained(tmp_path)
    assert list(map(in_lower_case, plain.hints(list(map(processor.features, clips))))) == [
        clip.transcript for clip in wanted
    ]
    assert not any("decoder" in name for name in runs.weights(tmp_path))


def test_a_long_clip_is_cut_in_its_pauses_and_each_chunk_ends_in_silence(loaded):
    clip = noise(57 * 16000)
    for pause in (25, 48):
        clip[pause * 16000 : pause * 16000 + 8000] = 0
    stretches = whisper_stretches(loaded[1].config, clip)
    assert np.cumsum([len(one) / 16000 - 3 for one in stretches]) == pytest.approx([25.25, 48.25, 57], abs=0.25)
    assert not any(one[-48000:].any() for one in stretches)
    assert len(whisper_stretches(loaded[1].config, noise(27 * 16000))) == 1
    assert min(map(len, whisper_stretches(loaded[1].config, noise(27 * 16000 + 1)))) > 8 * 16000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hint_config": {"language": "en"}}, "hints are off"),
        ({"hint_config": {"enabled": True}}, "need a whole Whisper model"),
        ({"hint_config": {"enabled": True, "template": "Heard"}}, "must hold {hint} once"),
        ({"hint_config": {"drop_share": 0.9}}, "add up to at most 1"),
        (HINTED | {"pad_audio_to_30s": True}, "cannot make hints"),
        ({"audio_model": WHISPER, "hint_config": {"enabled": True, "language": "Elvish"}}, "does not know"),
    ],
)
def test_hints_that_cannot_work_are_refused(keys, message, rows, tmp_path):
    with pytest.raises(InputError, match=message):
        runs.train(tmp_path, rows, **keys)


def test_a_model_without_hints_refuses_to_be_scored_with_them(rows, tmp_path):
    folder = runs.train(tmp_path / "run", rows, max_steps=1)
    with pytest.raises(InputError, match="trained without hints"):
        api.evaluate(model=str(folder), eval_sets=[rows], output_dir=str(tmp_path), hints=True)


@pytest.mark.parametrize("given", ["Ana, New  York", "Ana;New York;", '["Ana", "New York", "Ana"]', "Ana\nNew York"])
def test_hot_words_are_read_as_they_are_typed(given):
    assert read_hot_words(given) == ["Ana", "New York"]


@pytest.mark.parametrize("given", [[None], {"a": 1}, ["x" * 101], list(range(101)), ["\ud800"], "[Ana"])
def test_what_is_no_list_of_terms_is_refused(given):
    with pytest.raises(InputError, match="hot_words"):
        read_hot_words(given)


def test_lower_case_keeps_what_is_part_of_a_word_or_number():
    assert in_lower_case('"Don\u2019t," said Mr. O\'Hara-Smith: 3.5% at 10:30.') == (
        "don't said mr o'hara smith 3.5% at 10:30"
    )


def test_hints_are_dropped_and_corrupted_at_their_rates():
    text = " ".join(f"word{index}" for index in range(40))
    drawer = NoteDrawer(HintSettings(drop_share=0.3, corrupt_share=0.2), HotWordSettings(), WordPool([text]))
    hints = [drawer.hint(text, np.random.default_rng(seed)) for seed in range(1000)]
    corrupted = [hint for hint in hints if hint not in (None, text)]
    assert (hints.count(None), len(corrupted)) == pytest.approx((300, 200), abs=40)
    assert jiwer.wer([text] * len(corrupted), corrupted) == pytest.approx(0.15, abs=0.03)


def test_speech_that_whisper_missed_trains_without_a_hint_and_is_not_muted():
    drawer = NoteDrawer(HintSettings(mute_if_empty=True, drop_share=0), HotWordSettings(), WordPool([]))
    assert [drawer.hint("", np.random.default_rng(0), has_words) for has_words in (True, False)] == [None, ""]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 2**32), st.integers(0, 30))
def test_drawn_hot_words_are_rare_and_some_are_not_said(seed, distractors):
    texts = [f"{'the cat and ' * 2}Name{index}." for index in range(50)]
    drawer = NoteDrawer(HintSettings(), HotWordSettings(1.0, distractors), WordPool(texts))
    draws = [drawer.terms([texts[7]], np.random.default_rng([seed, draw])) for draw in range(30)]
    assert all(term.startswith("Name") and term[-1].isdigit() for terms in draws for term in terms)
    assert max(len(set(terms) - {"Name7"}) for terms in draws) <= distractors
    assert sum("Name7" in terms for terms in draws) > 10
    assert not distractors or any(set(terms) - {"Name7"} for terms in draws)


def test_infer_and_the_server_read_the_hints_and_hot_words_that_evaluate_reads(trained, loaded, spoken):
    clip, turns = samples(read_rows(spoken)[0]), [{"role": "user", "content": DEFAULT_PROMPT}]
    asked, found = user(audio(wav(clip, "FLOAT"))), set()
    with serving(trained) as server:
        for terms, hints in [([], True), (["Kytchen"], True), ([], False)]:
            (wanted,) = answering.replies(
                *loaded, [Request(turns, [clip], hot_words=terms, options=Options(hints, max_new_tokens=6))]
            )
            session = answering.session(*loaded, hot_words=terms, hints=hints, max_new_tokens=6)
            assert "".join(session.reply(None, [clip])) == wanted.text
            assert server.words(asked, max_tokens=6, extra_body={"hot_words": terms, "hints": hints}) == wanted.text
            found.add(wanted.text)
    assert len(found) == 3


def test_a_trusted_hint_is_the_reply_of_a_model_that_knows_nothing_in_every_use(spoken, tmp_path):
    folder = runs.train(
        tmp_path / "run", spoken, **HINTED | SHORT | {"hint_config": HINTED["hint_config"] | {"trust": 50}}
    )
    processor, clips = UltravoxProcessor.from_pretrained(folder), [samples(row) for row in read_rows(spoken)]
    runner = load_runner(processor.config, str(folder), torch.device("cpu"))
    hints = [in_lower_case(clip.transcript) for clip in listen(runner, processor, clips)]
    requests = [Request([{"role": "user", "content": DEFAULT_PROMPT}], [clip]) for clip in clips]
    assert [reply.text for reply in answering.replies(runner, processor, requests)] == hints
    assert "".join(answering.session(runner, processor).reply(None, clips[:1])) == hints[0]
    pipeline = UltravoxPipeline(UltravoxModel.from_pretrained(folder), processor=processor)
    given = [{"audio": clip, "sampling_rate": 16000} for clip in clips]
    assert pipeline(given, batch_size=3) == pipeline(given[:1], num_beams=2) + hints[1:] == hints
    assert pipeline(given[0], hints=False, max_new_tokens=8) not in hints[0]
    with serving(folder) as server:
        asked = user(audio(wav(clips[0], "FLOAT")))
        assert server.words(asked) == hints[0]
        untrusting = server.words(asked, max_tokens=8, extra_body={"trust": 0})
    assert untrusting == pipeline(given[0], trust=0, max_new_tokens=8) not in hints[0]
    # Only a transcript is pulled: neither another question about the clip, nor a typed turn after it.
    earlier = [{"role": "user", "content": DEFAULT_PROMPT}, {"role": "assistant", "content": hints[0]}]
    for other in ({"prompt": "Answer: <|audio|>"}, {"turns": earlier, "prompt": "go"}):
        assert pipeline(given[0] | other, max_new_tokens=8) == pipeline(given[0] | other, max_new_tokens=8, trust=0)


@pytest.mark.parametrize("keys", [{"trust": 50}, {"trust": 4}, {"trust": 6, "temperature": 1.0}, {"trust": 0}])
def test_a_hint_is_checked_as_a_draft_in_few_passes_and_changes_no_token(keys, loaded, spoken, monkeypatch):
    requests = [Request([], [samples(row)], options=Options(max_new_tokens=30, **keys)) for row in read_rows(spoken)]
    layer, passes = loaded[0].model.language_model.base_model.layers[0], []
    with layer.register_forward_hook(lambda *_: passes.append(1)):
        drafted, count = answering.replies(*loaded, requests), len(passes)
        monkeypatch.setattr(HintTrust, "draft", lambda *_: [])
        assert answering.replies(*loaded, requests) == drafted
    assert count <= (len(passes) - count) / (5 if keys["trust"] == 50 else 1)


@pytest.mark.parametrize(
    ("reply", "favoured"),
    [
        ([], [1]),
        ([1, 2], [3]),
        ([1, 9], []),  # in a word of its own
        ([1, 9, 3], [2]),  # after a changed word
        ([1, 9, 2], [3]),  # an added one
        ([1, 3, 2, 5], [6]),  # a missing one
        ([1, 2, 3, 2], [5]),  # a word that the hint has twice
        ([1, 2, 3, 2, 5, 6], [0]),
    ],
)
def test_trust_favours_the_token_that_follows_the_replys_place_in_its_hint(reply, favoured):
    trust = HintTrust([1, 2, 3, 2, 5, 6], 2.5, stop_ids=[0])
    steered([trust], [8, 8], torch.zeros(10))  # another beam was here before
    scores = steered([trust], reply, torch.ones(10))
    assert scores.tolist() == [3.5 if token in favoured else 1 for token in range(10)]
    assert trust.draft(reply)[:1] == [token for token in favoured if token]


def test_turning_hints_off_lets_a_hinted_model_be_padded_for_gguf(trained, spoken, tmp_path):
    keys = {"model_load_dir": trained, "pad_audio_to_30s": True, "hint_config": {"enabled": False}}
    config = set_up_model(runs.settings(runs.flags(tmp_path, spoken, **keys)), torch.float32).config
    assert (config.hint_config, config.pad_audio_to_30s) == (None, True)


def test_a_run_that_knew_nothing_of_hints_does_not_resume_with_them():
    refuse_changes({"seed": 1}, {"seed": 1, "hint_config.enabled": False, "hot_words_config.share": 0.0})
    with pytest.raises(InputError, match=r"hint_config\.enabled was None"):
        refuse_changes({"seed": 1}, {"seed": 1, "hint_config.enabled": True})


def test_plan_counts_whispers_decoder(capsys):
    def weights(*flags):
        plan.main(["--text_model", tiny_models.llm(), "--audio_model", WHISPER, "--data_type", "float32", *flags])
        return float(re.search(r"weights +([\d.]+) GB", capsys.readouterr().out)[1]) * 1e9

    assert weights("--hint_config.enabled", "true") - weights() == pytest.approx(4 * 29.6e6, rel=0.15)


def test_a_model_that_calls_tools_transcribes_by_its_whisper_or_refuses(trained, spoken, tmp_path):
    folder, file = (
        shutil.copytree(trained, tmp_path / "calling"),
        ("a.wav", wav(samples(read_rows(spoken)[1]), "FLOAT")),
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"task": "reply", "default_tools": json.dumps(TOOLS)}))
    with serving(folder) as server:
        create = functools.partial(server.client.audio.transcriptions.create, model="any", file=file)
        assert create(keywords=["Kytchen", "Kamera"], language="en-US").text == "Check the Kytchen, Kamera."
        assert "Kytchen" in create(prompt="We have a Kytchen Kamera.").text and "Kytchen" not in create().text
        assert create(language="de").text != create(languages=["en", "de"]).text == create().text
        with pytest.raises(openai.BadRequestError, match="trained to call tools"):
            create(extra_body={"hints": False})


def test_a_tuned_whispers_generation_config_is_read_as_transformers_reads_it(model, loaded, spoken, tmp_path):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    whisper.save_pretrained(tmp_path)
    model.hint_decoder.tokenizer.save_pretrained(tmp_path)
    stored = json.loads((file := tmp_path / "generation_config.json").read_text())
    stored |= {"language": "german", "eos_token_id": [stored["eos_token_id"]]}
    file.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"prev_sot_token_id"}}))
    frames = model.whispers_frames([loaded[1].features(samples(read_rows(spoken)[0]))])
    tuned = HintDecoder(HintConfig(str(tmp_path)), whisper.config, torch.device("cpu"), torch.float32)
    english, german = (model.hint_decoder.of_clips(frames, [Cue(("Kamera",), codes)]) for codes in ((), ("de",)))
    assert tuned.of_clips(frames, [Cue(("Kamera",))]) == german != english
