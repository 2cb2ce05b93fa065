"""What common clients send is served, and has its effect."""

import json
import math

import jsonschema
import pytest
import torch

from tests.chat_templates import TOOLS
from tests.recordings import speech
from tests.serving.servers import PROMPT, audio, user, wav
from ultravox import UltravoxModel

both_ways = pytest.mark.parametrize("stream", [False, True])


def test_fields_that_clients_send_unasked_change_nothing(served):
    idle = {"reasoning_effort": "none", "verbosity": "low", "prompt_cache_key": "a", "prompt_cache_retention": "24h"}
    idle |= {"frequency_penalty": 0, "logit_bias": {}, "logprobs": False, "response_format": {"type": "text"}, "n": 1}
    assert served.words(user(audio("down two")), **idle) == "down two"


def test_a_refusal_that_is_sent_back_is_the_assistants_words(served):
    turns = [{"content": "no"}, {"content": [{"type": "refusal", "refusal": "no"}]}, {"content": None, "refusal": "no"}]
    replies = [served.ask(user("go"), {"role": "assistant"} | turn, user("up"), max_tokens=3) for turn in turns]
    assert len({(reply.usage.prompt_tokens, reply.choices[0].message.content) for reply in replies}) == 1


def test_a_bias_and_the_penalties_move_a_tokens_score_by_their_amounts(served):
    (go,), (up,) = (served.responder.processor.chat.encode(word) for word in (" go", " up"))

    def level(_head, _inputs, scores):
        scores.zero_()

    with served.responder.runner.model.language_model.get_output_embeddings().register_forward_hook(level):
        options = {"logit_bias": {str(go): 10, str(up): 8.5}, "max_tokens": 4}
        assert served.words(user("go"), **options) == " go go go go"
        assert served.words(user("go"), **options, frequency_penalty=1) == " go go up go"
        assert served.words(user("go"), **options, presence_penalty=2) == " go up go go"


@both_ways
def test_logprobs_are_those_of_the_plain_forward(served, learnt, stream):
    odds = served.ask(user(audio(wav(speech("down two"), "FLOAT"))), logprobs=True, top_logprobs=2, stream=stream)
    odds, processor = odds.choices[0].logprobs.content, served.responder.processor
    inputs = processor(processor.chat.render([{"role": "user", "content": PROMPT}]) + "down two", speech("down two"))
    with torch.no_grad():
        chances = UltravoxModel.from_pretrained(learnt[0])(**inputs).logits[0, -len(odds) - 1 : -1].log_softmax(1)
    assert "".join(one.token for one in odds) == "down two"
    assert [one.logprob for one in odds] == pytest.approx(chances.max(1).values.tolist(), abs=1e-4)
    assert [one.top_logprobs[1].logprob for one in odds] == pytest.approx(
        chances.topk(2).values[:, 1].tolist(), abs=1e-3
    )


def test_a_transcript_has_its_logprobs_and_takes_keywords_and_a_chunking_strategy(served):
    create, file = served.client.audio.transcriptions.create, ("a.wav", wav(speech("down two")))
    said = create(
        model="any", file=file, include=["logprobs"], chunking_strategy={"type": "server_vad"}, languages=["en"]
    )
    assert "".join(one.token for one in said.logprobs) == said.text == "down two"
    assert math.exp(sum(one.logprob for one in said.logprobs)) > 0.5
    assert create(model="any", file=file, keywords=["left", "up"]).usage.input_tokens > said.usage.input_tokens


@both_ways
def test_a_reply_fits_its_response_format(served, stream):
    schema = {
        "type": "object",
        "properties": {"to": {"enum": ["up", "down"]}},
        "required": ["to"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "way", "schema": schema}}
    jsonschema.validate(json.loads(served.words(user(audio("up")), response_format=wanted, stream=stream)), schema)


def test_a_strict_tool_gets_a_value_of_its_enum_and_allowed_tools_narrow_the_choice(served):
    def called(text, tools=TOOLS, **options):
        calls = served.ask(user(audio(text)), tools=tools, max_tokens=60, **options).choices[0].message.tool_calls
        return [(call.function.name, json.loads(call.function.arguments)) for call in calls]

    other = TOOLS[0]["function"] | {"parameters": {"properties": {"to": {"enum": ["down"]}}, "required": ["to"]}}
    assert called("up", [{"type": "function", "function": other}, TOOLS[1]])[0] == ("walk", {"to": "up"})
    assert called("up", [{"type": "function", "function": other | {"strict": True}}, TOOLS[1]])[0] == (
        "walk",
        {"to": "down"},
    )
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "halt"}}]}
    assert {
        name for name, _ in called("down two", tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    } == {"halt"}
