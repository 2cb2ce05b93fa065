"""answer_match, agreement and the scores of hot words."""

import json
import os

import pytest

from tests import runs
from tests.evaluation.scores import predicted
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox.data.settings import EvalConfig
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.registry import measure
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError


def scored(metric, answers, **args):
    return measure(EvalConfig(metric, args), answers)[0]


@pytest.mark.parametrize(
    ("reference", "reply", "right"),
    [
        ("Paris", "It is **PARIS**, of course.", 1),
        ("Paris", "The capital (Paris) is large", 1),
        ("art", "It is Sparta.", 0),
        ("New York", "York is new", 0),
        ("8", "A spider has eight legs.", 1),
        ("twenty-one", "21", 1),
        ("4", "It is four. Four legs, that is.", 1),
        ("3", "two, three and five", 1),
        ("1200", "one thousand, two hundred", 1),
        ("one thousand", "About 1,000.", 1),
        ("one", "Only 1.", 1),
        ("5", "It costs $5.", 1),
        ("ten", "10%", 1),
        ("-5", "minus five degrees", 1),
        ("5", "It is -5.", 0),
        ("2", "2.1", 0),
        ("twenty", "twenty one", 0),
        ("4", "14", 0),
        ("mm", "mm", 1),
        ("mm", "um", 0),
        ("USA | United States", "In the United States.", 1),
        ('["USA", "United States"]', "the usa", 1),
        ("USA|", "Canada", 0),
        ("北京", "首都是北京。", 1),
        ("北京", "京北", 0),
        ("किताब", "यह कीताब है", 0),
        ("", "Hello", 0),
        ("", "", 1),
    ],
)
def test_a_reply_matches_if_it_holds_the_reference_as_whole_words(reference, reply, right):
    assert scored("answer_match", [Answer(reference, reply)])["answer_match"] == right


@pytest.mark.parametrize(
    ("reference", "reply", "right"),
    [
        ("no", "Yes, he lies. So the answer is: **No**.", 1),
        ("yes", "Yes, he lies. So the answer is: No.", 0),
        ("no", "The answer is yes. Wait, the answer is no because he turned.", 1),
        ("yes", "**Answer:**\nYes, it is plausible", 1),
        ("yes", "The answer is yes or no.", 0),
        ("no", "No one knows.", 0),
        ("no", "No, he does not.", 1),
        ("valid", "The answer is invalid.", 0),
        ("(B)", "A is odd, so the answer is (B) big red ball.", 1),
        ("(A)", "The answer is a big ball.", 0),
        ("8", "3 and 5, so \\boxed{8} in all", 1),
        ("1200", "The answer is 1,200.", 1),
        ("ant bee", "The answer is: ant, bee", 1),
    ],
)
def test_only_the_answer_that_a_reply_states_is_scored(reference, reply, right):
    assert scored("stated_answer", [Answer(reference, reply)])["stated_answer"] == right


def beside(llm, reply, reference=""):
    llm, reply = (Reply.in_words(one) if isinstance(one, str) else one for one in (llm, reply))
    return Answer(reference, reply.text, message=reply.message, from_text=llm.message)


def test_replies_agree_if_their_words_are_the_same():
    answers = [beside("It has 8 legs.", "it has eight legs"), beside("It is in Rome", "It is in Bonn"), beside("", "A")]
    scores = scored("agreement", answers)
    assert (scores["agreement"], scores["word_agreement"]) == pytest.approx((1 / 3, (1 + 3 / 4 + 0) / 3))
    assert scored("agreement", answers, first_words=3)["agreement"] == 2 / 3
    with pytest.raises(InputError, match="first_words must be at least 1"):
        scored("agreement", answers, first_words=0)


def test_replies_that_make_other_calls_do_not_agree():
    def call(to):
        return Reply("", "", calls=[{"type": "function", "function": {"name": "go", "arguments": {"to": to}}}])

    answers = [beside(call("up"), call("up")), beside(call("up"), call("down")), beside(call("up"), "")]
    assert scored("agreement", answers)["agreement"] == 1 / 3


def test_agreement_stands_beside_another_metric_for_the_rows_that_the_llm_answered():
    answers = [beside("Rome", "Rome", "Bonn"), beside("Rome", "Bonn", "Bonn"), Answer("Bonn", "Bonn")]
    scores = scored("answer_match", answers)
    assert (scores["answer_match"], scores["agreement"]) == (2 / 3, 1 / 2)


def test_agreement_asks_the_llm_by_itself_and_skips_rows_with_no_transcript(overfitted, tmp_path):
    rows = spoken_rows(tmp_path, 3)
    rows[1]["text"] = rows[2]["text"]  # so the LLM reads what the model does not hear
    rows += [{"audio": rows[0]["audio"], "response": "go"}, {"prompt": "go", "response": "up"}]
    entry = {"name": "asked", "path": write_rows(tmp_path / "rows.jsonl", rows), "eval_config": {"metric": "agreement"}}
    found = predicted(overfitted[0], "asked", tmp_path, "--data_sets", json.dumps(entry), "--max_skipped_share", 0.2)
    results = json.loads((tmp_path / "results.json").read_text())["asked"]
    assert (results["samples"], results["skipped"], results["references"]["llm"]["agreement"]) == (4, 1, 1)
    assert 0 < results["agreement"] == sum(row["llm"] == row["prediction"] for row in found) / 4 < 1


def test_hot_words_that_were_said_are_recalled_and_the_others_counted_as_invented():
    answers = [
        Answer(
            "ask Siobhan in New Ulm", "ask Shivon in new ulm.", hot_words=["Siobhan", "New Ulm", "new ulm", "Ask Me"]
        ),
        Answer("the annual report", "the Ann report", hot_words=["Ann", "Port"]),
        Answer("Zed's here", "zed is here", hot_words=["Zed"]),
        Answer("no list", "no list"),
    ]
    scores = scored("wer", answers, lang_id="en")
    assert (scores["hot_word_recall"], scores["hot_words_said"], scores["hot_words_invented"]) == (2 / 3, 3, 1)
    assert "hot_word_recall" not in scored("wer", answers[1:2])
    assert "hot_words_said" not in scored("wer", answers[3:])


def test_a_rows_hot_words_reach_the_results(overfitted, tmp_path):
    rows = [row | {"hot_words": [row["text"].split()[0], "Siobhan"]} for row in spoken_rows(tmp_path, 2)]
    manifest = write_rows(tmp_path / "rows.jsonl", rows)
    found = predicted(overfitted[0], manifest, tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())[manifest]
    written = sum(row["reference"].split()[0] in row["prediction"].split() for row in found)
    assert (results["hot_words_said"], results["hot_word_recall"]) == (2, written / 2)


@pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_LONG"), reason="runs a real Whisper")
def test_whisper_is_scored_on_hot_words_and_the_cascade_on_agreement(shared, tmp_path):
    row = read_rows(shared / "speech/librispeech-mini/validation.jsonl")[0]
    row |= {"audio": str(shared / "speech/librispeech-mini" / row["audio"]), "hot_words": ["the", "Siobhan"]}
    manifest = write_rows(tmp_path / "rows.jsonl", [row])
    run = runs.train(tmp_path / "run", manifest, audio_model="openai/whisper-tiny", do_train=False)
    entry = {"name": "asked", "path": manifest, "eval_config": {"metric": "agreement"}}
    flags = [
        "--eval_sets",
        manifest,
        "asked",
        "--data_sets",
        json.dumps(entry),
        "--eval_references",
        "whisper",
        "cascade",
    ]
    _, found = predicted(run, manifest, tmp_path, *flags)
    results = json.loads((tmp_path / "results.json").read_text())
    whisper = results[manifest]["references"]["whisper"]
    assert (whisper["hot_word_recall"], whisper["hot_words_said"], whisper["hot_words_invented"]) == (1, 1, 0)
    assert results["asked"]["references"]["cascade"]["agreement"] == (found["cascade"] == found["llm"])
