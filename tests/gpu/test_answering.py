"""Generation, hints, the server, the pipeline and the scoring models on a GPU, with no code from the Hub."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests import pretend_cuda, runs, tiny_models
from tests.evaluation.scores import predicted
from tests.exports import exported
from tests.gpu.budgets import counted_calls, counting
from tests.recordings import manifest, read_rows, speech
from tests.serving.servers import audio, serving, user
from ultravox import UltravoxModel, UltravoxProcessor, infer
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.engine.generate import choosing
from ultravox.engine.generate.responder import Responder
from ultravox.engine.generate.scheduler import Scheduler
from ultravox.evaluation.references.text_models import Chat, LocalModel
from ultravox.evaluation.references.transcriber import Transcriber
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.pipeline import UltravoxPipeline
from ultravox.model.request import Options, Request
from ultravox.runtime.hardware import own_device
from ultravox.serving.opening import load_model

EVERYTHING = tiny_models.LONG or not pretend_cuda.IS_ON
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module", autouse=True)
def no_hub_kernels():
    set_use_kernels = transformers.PreTrainedModel.set_use_kernels

    def refusing(model, wanted, *rest, **options):
        assert not wanted or model.device.type == "cpu", "transformers would fetch kernels from the Hub"
        return set_use_kernels(model, False, *rest, **options)

    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(transformers.PreTrainedModel, "set_use_kernels", refusing)
        yield


@pytest.fixture(scope="module")
def guided(rows, tmp_path_factory):
    keys = {"alignment_config": {"steps": 2, "weight": 0.3}, "stack_factor": 2, "ctc_guide": 1.0, "max_steps": 1}
    return runs.train(tmp_path_factory.mktemp("guided"), rows, **keys)


@pytest.fixture(scope="module")
def hinted(rows, tmp_path_factory):
    hints = {"enabled": True, "silence_secs": 1.5, "beams": 3, "rescorer": tiny_models.llm(), "trust": 2}
    keys = {"audio_model": tiny_models.whole_whisper(), "hint_config": hints, "max_steps": 1, "device": "cuda"}
    return runs.train(tmp_path_factory.mktemp("hinted"), rows, **keys)


def answered(model, device, data_type="float32", tools=None, **options):
    responder = Responder(*load_model(str(model), device, data_type), 16)
    clips = [np.pad(speech(tiny_models.PHRASES[row % 4]), (0, 160 * row)) for row in range(16)]
    turns, options = [{"role": "user", "content": DEFAULT_PROMPT}], Options(**{"max_new_tokens": 6} | options)
    requests = [Request(turns, [clip], tools=tools, options=options) for clip in clips]
    return [reply.text for reply in responder.answer(list(map(responder.preparer.check, requests)))]


@pytest.mark.parametrize(
    ("family", "compiles"),
    [
        *((name, False) for name in (FAMILIES if EVERYTHING else ("gemma3_text", "mixtral"))),
        ("gpt_neox", False),
        ("llama", True),
    ],
)
def test_generation_gives_the_cpus_replies_as_the_store_grows(family, compiles, tmp_path):
    rows = manifest(tmp_path, 4)
    run = runs.train(tmp_path / "run", rows, text_model=tiny_models.llm(family), do_train=False)
    flags = ["--eval_max_tokens", "110" if family != "gpt_neox" else "9"]
    on_gpu = predicted(run, rows, tmp_path / "gpu", *flags, "--device", "cuda", "--torch_compile", str(compiles))
    on_cpu = predicted(run, rows, tmp_path / "cpu", *flags, "--device", "cpu")
    assert sum(ours == theirs for ours, theirs in zip(on_gpu, on_cpu, strict=True)) >= len(on_cpu) - 1  # a near tie


STEERING = {
    "none": {"ctc_guide": 0},
    "sampling": {"ctc_guide": 0, "temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": (1,), "top_logprobs": 3},
    "ctc": {},
    "all": {
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.5,
        "logit_bias": {9: 1},
        "loop_guard_tokens": 1,
        "top_logprobs": 3,
    },
    "grammar": {"tools": TOOLS, "constrain": True},
    "trust": {},
}


@pytest.mark.parametrize("name", STEERING)
def test_16_rows_wait_at_most_twice_a_token_and_plan_no_attention(name, guided, hinted, monkeypatch):
    model = hinted if name == "trust" else guided
    with counted_calls(monkeypatch, Scheduler, "step") as passes:
        tokens = []
        choose = choosing.choose_next
        monkeypatch.setattr(choosing, "choose_next", lambda *given: (tokens.append(len(passes)), choose(*given)))
        answered(model, "cuda", "bfloat16", **STEERING[name])
    assert len(tokens) >= 6
    # The first pass reads the prompts, and waits once more, to see that nothing overflowed.
    for number, counts in enumerate(passes, 1):
        most = 2 if name in ("ctc", "all", "grammar") else 1
        assert counts.waits.total() <= most * tokens.count(number) + (number == 1), counts.waits
        assert not counts.attention_plans
    assert name != "none" or passes[-2].kernels < 150


@pytest.mark.parametrize("name", ["all", "grammar", "trust"])
def test_steered_replies_are_the_cpus(name, guided, hinted):
    model = hinted if name == "trust" else guided
    on_gpu, on_cpu = (answered(model, device, **STEERING[name]) for device in ("cuda", "cpu"))
    assert sum(ours == theirs for ours, theirs in zip(on_gpu, on_cpu, strict=True)) >= 15


@pytest.mark.parametrize("how", ["device", "device_map"])
def test_the_pipeline_makes_hints_plans_no_attention_and_leaves_cudnn_on(how, hinted):
    model = UltravoxModel.from_pretrained(
        hinted, dtype="bfloat16", **{"device_map": "cuda"} if how == "device_map" else {}
    )
    processor = UltravoxProcessor.from_pretrained(hinted)
    pipe = UltravoxPipeline(model=model, processor=processor, **{"device": "cuda"} if how == "device" else {})
    clips = [speech(text) for text in tiny_models.PHRASES[:2]]
    with counting() as counts:
        hints = model.hints([processor.features(clip) for clip in clips])
        pipe([{"audio": clip, "sampling_rate": 16000} for clip in clips], batch_size=2, max_new_tokens=4)
    assert hints == tiny_models.PHRASES[:2] and model.device.type == "cuda"
    assert not counts.attention_plans and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_server_answers_two_turns(overfitted):
    folder, manifest = overfitted
    said = read_rows(manifest)[3]["text"]
    clip = audio(Path(manifest).with_name("3.wav").read_bytes())
    with serving(folder, device="cuda") as server:
        assert server.words(user(clip)) == said
        assert server.ask(
            user(clip), {"role": "assistant", "content": said}, user("go"), stream=True, max_tokens=3
        ).usage.completion_tokens


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
def test_a_packed_model_is_scored_and_answers(data_type, overfitted, tmp_path, capsys):
    folder, manifest = overfitted
    packed, flags = exported(tmp_path / "int8", folder, quantize="int8"), ["--device", "cuda", "--data_type", data_type]
    assert all(row["prediction"] == row["reference"] for row in predicted(packed, manifest, tmp_path, *flags))
    infer.main(["--model", str(packed), "--audio", manifest.replace("rows.jsonl", "3.wav"), *flags])
    assert capsys.readouterr().out == read_rows(manifest)[3]["text"] + "\n"


def test_a_slurm_task_that_sees_only_its_own_gpu_transcribes_there(hinted, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "17")
    predicted(
        hinted,
        rows,
        tmp_path,
        "--device",
        "cuda",
        "--eval_dataset_args.max_samples",
        "2",
        "--eval_references",
        "whisper",
        "cascade",
    )
    assert "whisper" in (tmp_path / "results.json").read_text().lower()
    assert Transcriber(tiny_models.whole_whisper(), "en", own_device("cuda")).model.device == torch.device("cuda", 0)


def test_a_ranks_judge_keeps_to_the_ranks_gpu(monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with torch.cuda.device(1):
        judge = LocalModel(tiny_models.llm(), own_device("auto"))
        assert {weight.device.index for weight in judge.model.parameters()} == {1}
        assert judge.reply([Chat([{"role": "user", "content": "go"}])], 2)[0].text
