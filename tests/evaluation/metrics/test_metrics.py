import json

import jiwer
import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_models
from tests.evaluation.scores import scored
from tests.mock_servers import chat_server
from ultravox.evaluation.metrics.match_metrics import chosen
from ultravox.model.input_errors import InputError

PAIRS = {
    "en": [("The cat sat on the mat.", "the cat sat on a mat"), ("He left early today", "He left early today too")],
    "de": [("Grüße aus Köln an euch alle!", "Grüße aus Bonn an euch alle"), ("Das ist gut so", "Das ist gut so")],
    "zh": [("今天天气很好", "今天天气不好"), ("我们明天去北京", "我们明天去北京吧")],
}


@pytest.mark.parametrize("language", PAIRS)
def test_scores_equal_jiwers_and_sacrebleus_own(language):
    references, predictions = map(list, zip(*PAIRS[language], strict=True))
    scores = {name: scored(name, PAIRS[language], lang_id=language) for name in ("wer", "cer", "bleu", "chrf")}
    lowered = [[text.lower() for text in texts] for texts in (references, predictions)]
    assert scores["cer"]["cer_raw"] == jiwer.cer(*lowered)
    assert scores["wer"]["wer_raw"] == (jiwer.cer if language == "zh" else jiwer.wer)(*lowered)
    assert scores["wer"]["wer"] == pytest.approx({"en": 2 / 10, "de": 1 / 10, "zh": 2 / 13}[language])
    tokenizer = "zh" if language == "zh" else "13a"
    assert scores["bleu"]["bleu"] == sacrebleu.corpus_bleu(predictions, [references], tokenize=tokenizer).score > 0
    assert scores["chrf"]["chrf"] == sacrebleu.corpus_chrf(predictions, [references]).score
    assert f"tok:{tokenizer}" in scores["bleu"]["signature"]
    assert "Whisper's" in scores["wer"]["normalizer"]


def test_english_is_normalised_as_whisper_does():
    scores = scored("wer", [("It's twenty two, Mr. Lee.", "it is 22 mister lee")], lang_id="en-US")
    assert scores["wer"] == 0 < scores["wer_raw"]


def test_vowel_signs_count_and_punctuation_in_unspaced_text_does_not():
    assert scored("wer", [("यह किताब है", "यह कीताब है।")], lang_id="hi")["wer"] == pytest.approx(1 / 3)
    assert scored("cer", [("今天好", "今天\N{FULLWIDTH COMMA}好。")], lang_id="zh")["cer"] == 0


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("ab ", max_size=8), st.text("ab ", max_size=8)), min_size=1, max_size=5))
def test_any_rows_get_jiwers_wer(pairs):
    assert scored("wer", pairs)["wer"] == jiwer.wer(*map(list, zip(*pairs, strict=True)))


def test_the_interval_is_as_wide_as_theory_says():
    low, high = scored("exact_match", [("a", "a" if index % 5 else "b") for index in range(400)])["exact_match_ci95"]
    assert (low, high) == pytest.approx(0.8 + np.array([-1.96, 1.96]) * (0.8 * 0.2 / 400) ** 0.5, abs=0.006)


def test_partial_match_takes_a_reply_that_contains_the_reference():
    pair = [("((noise))", "It is ((Noise))")]
    assert [scored(name, pair)[name] for name in ("exact_match", "partial_match")] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("b", "B"),
        ("**(C)** Paris", "C"),
        ("A. Rome, not B", "A"),
        ("A good guess would be D", "D"),
        ("Not A. The answer is: B", "B"),
        ("The answer is a cat", None),
        ("B or C", None),
        ("A is right", "A"),
    ],
)
def test_the_choice_is_read_from_a_reply(reply, choice):
    assert chosen(reply, list("ABCD")) == choice


def test_multiple_choice_counts_replies_that_choose_nothing():
    scores = scored(
        "multiple_choice", [("yes", "Yes, it is."), ("no", "yes"), ("no", "nobody knows")], choices=["yes", "no"]
    )
    assert (scores["multiple_choice"], scores["unanswered"]) == (1 / 3, 1)
    with pytest.raises(InputError, match="is none of A, B"):
        scored("multiple_choice", [("yes", "yes")])


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ('Sure {x}:\n```json\n{"b": [true], "a": 1.0}\n```', 1),
        ('{"a": 1, "b": [1]}', 0),
        ('{"a": 1', 0),
        ("[" * 3000, 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_json_is_compared_as_values(reply, right):
    assert scored("json_match", [('{"a": 1, "b": [true]}', reply)])["json_match"] == right


def test_tool_calls_match_in_each_common_form():
    calls = [{"name": "go", "arguments": {"to": "up"}}, {"name": "stop", "arguments": {}}]
    right = [
        '<tool_call>{"name": "stop", "arguments": {}}</tool_call><tool_call>{"name": "go", "arguments": {"to": "up"}}',
        '{"name": "go", "parameters": {"to": "up"}}; {"name": "stop"}',
        json.dumps([{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]),
    ]
    wrong = ['{"name": "go", "arguments": {"to": "down"}} {"name": "stop"}', "I will go up."]
    scores = scored("tool_call_match", [(json.dumps(calls), reply) for reply in right + wrong])
    assert (scores["tool_call_match"], scores["tool_name_match"]) == (3 / 5, 4 / 5)


def test_a_judge_on_a_server_sees_each_case_and_its_verdicts_are_counted():
    def verdict(request, _headers):
        case = json.loads(request["messages"][0]["content"].partition("\n")[0])
        assert (request["model"], case["question"]) == ("big", "Which way?")
        return "Hmm" if not case["reply"] else "<think>no?</think>Yes." if case["reference"] in case["reply"] else "no"

    with chat_server(verdict) as url:
        pairs = [("up", reply, "Which way?") for reply in ("go up", 'down"\nyes', "", "up <|audio|>")]
        scores = scored("judge", pairs + pairs[:2] * 8, model="big", server_url=f"{url}/v1")
    assert (scores["judge"], scores["unclear_verdicts"]) == (10 / 19, 1)


def test_a_local_judge_is_asked_for_every_row():
    with pytest.raises(InputError, match="neither yes nor no of 9 of 9"):  # a random model says neither word
        scored("judge", [("up", "up")] * 9, model=tiny_models.llm(), max_tokens=1)
