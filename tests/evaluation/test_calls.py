"""A model that is trained to call tools, in evaluate, infer, the pipeline and an export."""

import functools
import io
import json
import os
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
import transformers

from tests import runs, tiny_models
from tests.chat_templates import NO_TOOLS_TEMPLATE, RESULT, TOOLS, calls, calls_in, says
from tests.data.opened import conversations_in
from tests.evaluation.scores import predicted
from tests.exports import exported
from tests.pipeline_prompts import prepared_by
from tests.recordings import noise, speech, write_rows
from ultravox import UltravoxConfig, infer
from ultravox.data.conversations import read_conversation
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, EvalConfig, SetChoice
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.registry import measure
from ultravox.model.input_errors import InputError

SYSTEM, ASK = {"role": "system", "content": "yes"}, {"role": "user", "content": "go <|audio|>"}
REPLIES = {
    "up": calls(("walk", {"to": "up"})),
    "down two": calls(("walk", {"steps": 2, "to": "down"})),
    "stop": calls(("halt", {})),
    "no no no": says("left"),
}
LONG = ("--eval_max_tokens", 40)
# `up` is no longer among the choices, so the reply that was learnt breaks the schema.
STRICT_TOOLS = json.loads(json.dumps(TOOLS).replace('"up", ', ""))
WITHOUT_THIS_PACKAGE = """
import json, sys
sys.modules["ultravox"] = None
import transformers
pipe, requests = transformers.pipeline(model=sys.argv[1], trust_remote_code=True), json.loads(sys.argv[2])
options = {"max_new_tokens": 40, "return_message": True, "batch_size": 3}
print(json.dumps([pipe(requests, **options), pipe(requests, constrain=False, **options)]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("calls")


@pytest.fixture(scope="module")
def call_rows(folder):
    rows = []
    for text, reply in REPLIES.items():
        soundfile.write(path := str(folder / f"{text}.wav"), speech(text), 16000)
        rows.append({"audio": path, "text": text, "messages": [SYSTEM, ASK, reply], "tools": TOOLS, "room": len(text)})
    rows[2]["messages"] += [RESULT, says("right")]
    soundfile.write(folder / "noise.wav", noise(4000), 16000)
    return [*rows, {"audio": str(folder / "noise.wav"), "messages": [SYSTEM, ASK], "response": "", "tools": TOOLS}]


@pytest.fixture(scope="module")
def model(folder, call_rows):
    (folder / "my.jinja").write_text(NO_TOOLS_TEMPLATE)
    keys = {"chat_template": folder / "my.jinja", "chat_template_kwargs": {"tool_listing": "names"}, "constrain": True}
    keys |= {"loss_mask_type": "all_assistant", "text_model_lora_config": {"unfreeze_layers": [".*"]}}
    manifest = write_rows(folder / "rows.jsonl", call_rows)
    return runs.train(folder / "run", manifest, **keys, max_steps=150, batch_size=5, loop_guard_tokens=2)


@pytest.fixture(scope="module")
def pipe(model):
    return transformers.pipeline(model=str(model), trust_remote_code=True, device="cpu")


def results_in(folder):
    return next(iter(json.loads((folder / "results.json").read_text()).values()))


def test_the_model_is_saved_with_our_template_and_its_way_of_asking(model):
    config, template = UltravoxConfig.read(str(model)), (model / "chat_template.jinja").read_text()
    assert (config.default_prompt, config.default_system_prompt, config.constrain) == (ASK["content"], "yes", True)
    assert json.dumps(config.default_tools) == json.dumps(TOOLS)  # in the same order, which the prompt shows
    assert "ultravox tool template" in template and template.endswith(NO_TOOLS_TEMPLATE)


def test_a_way_of_asking_that_most_rows_do_not_share_is_no_default(call_rows, tmp_path, log):
    others = [{"audio": call_rows[0]["audio"], "text": "up", "prompt": f"{word} <|audio|>"} for word in "aab"]
    run = runs.train(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", [call_rows[2], *others]), max_steps=1)
    config = json.loads((run / "config.json").read_text())
    assert (config["default_prompt"], config["default_tools"]) == (None, None)
    assert "no default_prompt" in log.text


def test_every_turn_is_scored_on_its_calls_with_no_configuration(model, folder, tmp_path):
    found = predicted(model, folder / "rows.jsonl", tmp_path, *LONG, "--eval_turns", "all_assistant")
    assert [(row["row"], row["turn"]) for row in found] == [(0, 2), (1, 2), (2, 2), (2, 4), (3, 2), (4, 2)]
    assert [row["prediction"] for row in found] == [
        "@walk to: up",
        "@walk steps: 2, to: down",
        "@halt",
        "right",
        "left",
        "",
    ]
    call = {"id": "call00001", "type": "function", "function": {"name": "walk", "arguments": '{"to": "up"}'}}
    assert found[0]["message"].pop("confidence") > 0.5
    assert found[0]["message"] == says("", reasoning_content=None, tool_calls=[call], finish_reason="tool_calls")
    results = results_in(tmp_path)
    assert (next(iter(results)), results["tool_call_match"], results["argument_recall"]) == ("tool_call_match", 1, 1)
    assert (results["samples"], results["skipped"], results["cut_off"]) == (6, 0, 0)


def test_faults_are_named_in_the_report_and_groups_are_scored_apart(model, call_rows, tmp_path):
    wanted = [{"to": "up"}, {"to": "down"}, {"to": "<b>", "steps": 2, "note": "x"}]
    rows = [
        {"audio": call_rows[min(index, 1)]["audio"], "messages": [ASK, calls(("walk", one))], "Room": 10 - index // 2}
        for index, one in enumerate(wanted)
    ]
    manifest = write_rows(tmp_path / "rows.jsonl", [*rows, {"audio": call_rows[2]["audio"], "response": ""}])
    predicted(model, manifest, tmp_path, *LONG, "--group_by", "room")  # the rows lean on the model's defaults
    results, page = results_in(tmp_path), (tmp_path / "report.html").read_text()
    assert (results["tool_call_match"], results["argument_recall"], results["unwanted_calls"]) == (1 / 4, 2 / 4, 1)
    groups = [(name, one["tool_call_match"], one["argument_recall"]) for name, one in results["groups"].items()]
    assert groups == [("9", 0, 0), ("10", 0.5, 1), ("(none)", 0, 0)]
    notes = ["invented walk.steps: 2", "missing walk.note", "for &#34;&lt;b&gt;&#34;", "invented call of halt"]
    assert all(note in page for note in [*notes, "where room is 9", "argument_recall 50.0%"])
    with pytest.raises(InputError, match="columns of eval_sets are: audio, messages, room, response"):
        predicted(model, manifest, tmp_path, "--group_by", "speaker")


@pytest.mark.parametrize(
    ("wanted", "given", "exact", "recall", "faults"),
    [
        ([{"a": 1}], [{"a": 1.0}], 1, 1, {}),
        ([{"a": 1}], [{"a": True}], 0, 0, {"f.a": [1, 0, 0]}),
        ([{"a": 1}], [{"a": 1, "b": 2}], 0, 1, {"f.b": [0, 0, 1]}),
        ([{"a": 1, "b": 2}], [{"a": 1}], 0, 0, {"f.b": [0, 1, 0]}),
        ([{"a": 1}, {"a": 1, "b": 2}], [{"a": 1, "b": 2}, {"a": 1, "c": 3}], 0, 1, {"f.c": [0, 0, 1]}),
        ([{"a": 1}], [{"a": 1}, {"a": 1}], 0, 0, {"f": [0, 0, 1]}),
        ([{}], [], 0, 0, {"f": [0, 1, 0]}),
        ([], [], 1, 1, {}),
    ],
)
def test_argument_recall_forgives_only_extra_arguments(wanted, given, exact, recall, faults):
    reference = json.dumps([{"name": "f", "arguments": one} for one in wanted])
    answer = Answer(reference, "", message=calls(*(("f", one) for one in given)))
    scores = measure(EvalConfig("argument_recall"), [answer])[0]
    assert (next(iter(scores)), scores["tool_call_match"], scores["argument_recall"]) == (
        "argument_recall",
        exact,
        recall,
    )
    assert {subject: list(counts.values()) for subject, counts in scores["faults"].items()} == faults


def test_with_thinking_on_only_the_answer_is_scored(tmp_path):
    template = tiny_models.CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"
    rows = [{"messages": [{"role": "user", "content": "go"}, says("<think>left right</think>up")]}]
    keys = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": True}, "batch_size": 1}
    manifest, everything = write_rows(tmp_path / "rows.jsonl", rows), {"unfreeze_layers": [".*"]}
    typed = {"name": manifest, "text_only": True}
    run = runs.train(tmp_path / "run", typed, **keys, max_steps=40, text_model_lora_config=everything)
    (row,) = predicted(run, json.dumps(typed), tmp_path, *LONG)
    assert (row["reference"], row["prediction"], row["message"]["reasoning_content"]) == ("up", "up", "left right")
    assert results_in(tmp_path)["wer"] == 0


def test_the_pipeline_needs_only_audio_and_gives_text_by_default(pipe, call_rows):
    assert pipe([row["audio"] for row in call_rows[::4]]) == ["@walk to: up", ""]
    assert calls_in(pipe(call_rows[1]["audio"], return_message=True)) == calls_in(REPLIES["down two"])
    assert pipe(call_rows[1]["audio"], max_new_tokens=12, return_message=True)["finish_reason"] == "length"
    assert pipe(call_rows[0]["audio"], num_beams=2) == "@walk to: up"
    bare = {"audio": call_rows[0]["audio"], "tools": [], "turns": [SYSTEM | {"content": ""}]}
    assert prepared_by(pipe, bare).prompt.text.startswith("<|im_start|>user\ngo ")


def test_the_pipeline_builds_the_prompt_that_evaluate_does(pipe, call_rows, tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": "go "}, {"type": "input_audio"}]}
    turns, clip = [SYSTEM, parts, REPLIES["up"], RESULT], call_rows[0]["audio"]
    row = {"audio": clip, "messages": [*turns, says("right")], "tools": TOOLS[1:]}
    (data_set,) = open_sets([SetChoice(write_rows(tmp_path / "rows.jsonl", [row]))], [], DatasetArgs(), "test")
    conversation = read_conversation(data_set.row(0).record, data_set.entry)
    wanted = pipe.processor.chat.render(conversation.turns, TOOLS)  # which it learnt by heart
    assert "Tools:\n@walk\n@halt\n\nyes" in wanted and "\ngo <|audio|>" in wanted and "\n@walk to: up<" in wanted
    given = prepared_by(pipe, {"audio": clip, "turns": turns, "tools": TOOLS[1:]}).marks
    assert [2 if token < 0 else token for token in given] == pipe.processor(wanted, [clip])["input_ids"][0].tolist()


def test_an_export_without_this_package_makes_evaluates_calls_constrained_or_not(model, call_rows, tmp_path):
    rows = [row | {"messages": row["messages"][:3], "tools": STRICT_TOOLS} for row in call_rows]
    manifest, flags = write_rows(tmp_path / "rows.jsonl", rows), [(), ("--constrain", "false")]
    held, free = ([row["message"] for row in predicted(model, manifest, tmp_path, *LONG, *own)] for own in flags)
    confidences = [message.pop("confidence") for message in held + free]
    assert calls_in(free[0]) == [("walk", {"to": "up"})] and held[1:] == free[1:]
    assert [arguments["to"] for _, arguments in calls_in(held[0])] in (["up left"], ["down"])
    requests = json.dumps([{"audio": row["audio"], "tools": STRICT_TOOLS} for row in rows])
    words = [sys.executable, "-c", WITHOUT_THIS_PACKAGE, exported(tmp_path / "export", model), requests]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "PYTHONPATH": ""}
    result = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    found = [message for messages in json.loads(result.stdout) for message in messages]
    assert [message.pop("confidence") for message in found] == pytest.approx(confidences, abs=2e-3)
    assert found == held + free


def test_padded_generation_is_constrained_as_the_pipeline_is(call_rows, tmp_path):
    manifest, llm = write_rows(tmp_path / "rows.jsonl", call_rows[:1]), tiny_models.llm("gpt_neox")
    keys = {"chat_template": NO_TOOLS_TEMPLATE, "chat_template_kwargs": {"tool_listing": "names"}, "batch_size": 1}
    keys |= {"text_model_lora_config": {"unfreeze_layers": [".*"]}}
    run = runs.train(tmp_path / "run", manifest, text_model=llm, **keys, max_steps=30)
    manifest = write_rows(tmp_path / "strict.jsonl", [call_rows[0] | {"tools": STRICT_TOOLS}])
    (row,) = predicted(run, manifest, tmp_path, *LONG, "--constrain")
    pipe = transformers.pipeline(model=str(run), trust_remote_code=True, device="cpu")
    held = pipe(call_rows[0]["audio"], tools=STRICT_TOOLS, constrain=True, max_new_tokens=40)
    assert row["prediction"] == held != pipe(call_rows[0]["audio"], tools=STRICT_TOOLS) == "@walk to: up"


def test_infer_prints_calls_as_json_and_takes_tools_and_results(model, call_rows, tmp_path, capsys, monkeypatch):
    def ask(*flags):
        infer.main(["--model", str(model), "--data_type", "float32", *map(str, flags)])
        return capsys.readouterr().out.splitlines()

    monkeypatch.setattr(sys, "stdin", io.StringIO("/result arrived\n"))
    assert ask("--audio", call_rows[2]["audio"], "--chat") == ['{"name": "halt", "arguments": {}}', "right"]
    assert ask("--audio", call_rows[3]["audio"]) == ["left"]
    (tmp_path / "tools.json").write_text(json.dumps(STRICT_TOOLS))
    (line,) = ask("--audio", call_rows[0]["audio"], "--tools", tmp_path / "tools.json")
    assert json.loads(line)["arguments"]["to"] in ("up left", "down")
    with pytest.raises(InputError, match="neither a JSON list nor a file"):
        ask("--prompt", "go", "--tools", "absent.json")
    with pytest.raises(InputError, match="there are none"):
        ask("--prompt", "go", "--tools", "[]", "--constrain")


def test_nested_parquet_gives_the_prompts_that_jsonl_gives(tmp_path):
    rows = []
    for tool, arguments in zip(TOOLS, ({"to": "up"}, {"fast": True}), strict=True):
        call = {"type": "function", "function": {"name": tool["function"]["name"], "arguments": arguments}}
        rows.append({"messages": [{"role": "user", "content": "go"}, says("", tool_calls=[call])], "tools": [tool]})
    (tmp_path / "shards").mkdir()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "shards/rows.parquet")
    jsonl = write_rows(tmp_path / "rows.jsonl", rows)
    datasets.Dataset.from_json(jsonl).to_parquet(tmp_path / "json.parquet")  # which holds unlike structs as JSON
    paths = [jsonl, *(tmp_path / name for name in ("shards/rows.parquet", "shards/*.parquet", "json.parquet"))]
    render = functools.partial(tiny_models.tokenizer().apply_chat_template, tokenize=False)
    texts = [[render(one.messages, one.tools) for one in conversations_in(path)] for path in paths]
    assert texts == [texts[0]] * 4 and "null" not in "".join(texts[0])


def test_an_empty_response_is_a_reply_except_in_a_sheet(tmp_path):
    (given,) = conversations_in(write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "go", "response": ""}]))
    (tmp_path / "rows.csv").write_text("audio,text,response\na.wav,go,\na.wav,,\n")
    assert [one.reply for one in (given, *conversations_in(tmp_path / "rows.csv"))] == [says(""), says("go"), None]
