"""Scores in every script, of digits, of brackets and of silence."""

import itertools
import json

import jiwer
import langcodes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tests.evaluation.scores import predicted, scored
from tests.recordings import spoken_rows, write_rows
from ultravox.evaluation.metrics.languages import language_of
from ultravox.evaluation.metrics.match_metrics import chosen
from ultravox.evaluation.metrics.normalisers import as_transcripts

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
UNSPACED = {
    ("zh", "zho", "cmn_Hans", "Chinese"): ("今天天气很好", "今天天气不好。"),
    ("ja", "jpn"): ("コーヒーを飲みます", "コーヒーを、読みます"),
    ("th", "tha"): ("ฉันกินข้าว", "ฉันกินข่าว"),
    ("km", "khm"): ("ខ្ញុំចង់ទៅ", "ខ្ញុំ\u200bចង់នៅ"),
    ("my", "mya", "bur"): ("မင်္ဂလာပါ", "မင်္ဂလာမါ"),
}


def wer(reference, prediction, language=None):
    return scored("wer", [(reference, prediction)], lang_id=language)["wer"]


@pytest.mark.parametrize(("codes", "pair"), UNSPACED.items(), ids=[codes[0] for codes in UNSPACED])
def test_one_wrong_character_is_one_error_however_the_language_is_named(codes, pair):
    for language in (None, *codes):
        for metric in ("wer", "cer"):
            assert scored(metric, [pair], lang_id=language)[metric] == 1 / len(pair[0])
    bleus = {scored("bleu", [pair], lang_id=language)["bleu"] for language in (None, *codes)}
    assert len(bleus) == 1 and bleus.pop() > 20


def test_a_set_of_several_scripts_counts_each_in_its_own_unit():
    pairs = [
        ("我用 new phone 打电话", "我用new phones打电话"),
        ("the cat sat on the mat today", "the cat sat on the mat today"),
    ]
    assert scored("wer", pairs)["wer"] == 1 / 14
    wrong = [("今天天气很好", "今天天气很差"), ("the cat sat on the mat today",) * 2]
    assert scored("bleu", wrong)["bleu"] == scored("bleu", wrong, lang_id="zh")["bleu"]


def test_bleus_tokenizer_can_be_named():
    assert "tok:char" in scored("bleu", [("go up", "go up")], tokenize="char")["signature"]


def test_every_language_of_whisper_has_its_three_letter_code():
    for code, name in LANGUAGES.items():
        spellings = (code, langcodes.get(code).to_alpha3(), langcodes.get(code).to_alpha3("B"), name.split()[0])
        assert {language_of({"lang_id": spelling}) for spelling in spellings} == {code}
    assert [language_of({"lang_id": name}) for name in ("cmn_Hans", "arb", "nob", "swh")] == ["zh", "ar", "no", "sw"]
    assert [language_of({"lang_id": name}) for name in ("eng", "ger", "pt_BR", "kab", " ")] == [
        "en",
        "de",
        "pt",
        "kab",
        None,
    ]


@pytest.mark.parametrize("language", ["tr", "tur", "az", None])
def test_turkish_letter_case_is_no_error_and_a_lost_dot_is_one(language):
    lower = "istanbul \u0131ş\u0131k"
    for metric, right in ("wer", 0), ("cer", 0), ("exact_match", 1), ("partial_match", 1), ("answer_match", 1):
        scores = scored(metric, [("İSTANBUL IŞIK", lower), ("İyi", "İyi".lower())], lang_id=language)
        assert scores[metric] == scores.get(f"{metric}_raw", right) == right
    assert wer(lower, "istanbul işik", language) == 1 / 2


@pytest.mark.parametrize(
    ("reference", "prediction", "errors"),
    [
        ("كَتَبَ الولد", "كتب الولـد", 0),
        ("שָׁלוֹם עולם", "שלום עולם", 0),
        ("می\u200cروم خانه", "میروم خانه\u200f", 0),
        ("Việt Nam", "Vie\u0323\u0302t nam", 0),
        ("οδος ψηλη".upper(), "οδος ψηλη", 0),
        ("schön ist", "schon ist", 1),
        ("안녕 하세요", "안녕 하세유", 1),
    ],
)
def test_only_what_a_reader_would_call_another_word_is_an_error(reference, prediction, errors):
    assert wer(reference, prediction) == errors / 2


def test_a_choice_is_found_in_unspaced_text():
    assert [chosen(text, list("ABCD")) for text in ("答案是B。", "选\uff23", "A或B")] == ["B", "C", None]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("pin 8 3 1 5", "pin eight three one five"),
        ("Pin: 8, 3, 1, 5.", "pin 8315"),
        ("call 412-268-0142", "call four one two two six eight oh one four two"),
        ("agent 007", "agent double oh seven"),
        ("gate 4 2", "gate four two"),
        ("pin eight 3 one 5", "pin 83 15"),
    ],
)
def test_digits_match_however_they_are_written(written, spoken):
    assert wer(written, spoken, "en") == wer(spoken, written, "en") == 0


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("0123456789", min_size=3, max_size=10), st.sampled_from([" ", "-", ", ", ""]), st.data())
def test_one_wrong_digit_is_one_error(digits, separator, data):
    at = data.draw(st.integers(0, len(digits) - 1))
    wrong = f"{digits[:at]}{(int(digits[at]) + 1) % 10}{digits[at + 1 :]}"
    for heard, errors in (digits, 0), (wrong, 1):
        forms = [(separator.join(one), " ".join(DIGITS[int(digit)] for digit in one)) for one in (digits, heard)]
        for reference, prediction in (forms[0][0], forms[1][1]), (forms[0][1], forms[1][0]):
            edits = jiwer.process_words(*as_transcripts(f"pin {reference}", f"pin {prediction}", "en"))
            assert edits.substitutions + edits.deletions + edits.insertions == errors


@pytest.mark.parametrize(
    "pair",
    [
        ("On May 15, 1990 he was 21.", "on may 5 1990 he was twenty one"),
        ("On May 15, 1990", "in May 1990"),
        ("july twelfth nineteen sixty nine", "July 12, 1969."),
        ("They won 4-2 at 10:05.", "they won 42 at 10 5"),
        ("It cost $1,005.05, or 0.007%.", "it cost 1005 dollars or 7 percent"),
        ("No one saw one of the 2 men", "no 1 saw one of the two man"),
        ("He (the king) left [laughs] early", "he (the king) left early"),
        ("Uh, I can't; Dr. Lee's out.", "i cannot doctor lee is out"),
    ],
)
def test_ordinary_prose_scores_as_with_whispers_own_normaliser(pair):
    assert wer(*pair, "en") == jiwer.wer(*map(EnglishTextNormalizer({}), pair))


def test_read_books_are_normalised_as_whisper_does(shared):
    lines = (shared / "speech/librispeech-mini/train.jsonl").read_text().splitlines()
    texts, whispers = [json.loads(line)["text"] for line in lines], EnglishTextNormalizer({})
    for pair in itertools.pairwise(texts[:300]):
        assert [text.split() for text in as_transcripts(*pair, "en")] == [whispers(text).split() for text in pair]


@pytest.mark.parametrize("language", ["en", "de", None])
def test_words_that_a_reply_adds_in_brackets_are_errors(language):
    for reply in "go up (I think)", "go [I think] up", "<I think> go up", "go up ((I think))":
        assert wer("go up", reply, language) == 1
    assert wer("go [noise] up", "go up", language) == wer("go [noise] up", "go up [Noise]", language) == 0
    assert wer("go up now", "go (up) now", language) == 0


@pytest.mark.parametrize("metric", ["wer", "cer"])
def test_words_on_silence_are_insertions_and_are_counted(metric):
    scores = scored(metric, [("go up", "go up"), ("", "Thank you."), ("", "..."), ("[noise]", "[BLANK]")])
    assert (scores["silent_rows"], scores["words_on_silence"]) == (3, 3)
    assert scores[metric] == (3 / 2 if metric == "wer" else 14 / 5)


def test_only_silence_matches_an_empty_reference():
    assert scored("partial_match", [("", "Thank you."), ("", "")])["partial_match"] == 1 / 2


def test_a_row_whose_text_is_empty_is_scored_and_not_skipped(overfitted, tmp_path, log):
    said, silent = spoken_rows(tmp_path, 2)
    manifest = write_rows(tmp_path / "rows.jsonl", [said, silent | {"text": ""}])
    invented = predicted(overfitted[0], manifest, tmp_path)[1]["prediction"].split()
    results = json.loads((tmp_path / "results.json").read_text())[manifest]
    assert (results["samples"], results["silent_rows"]) == (2, 1)
    assert results["words_on_silence"] == len(invented) > 0
    assert results["wer"] == len(invented) / len(said["text"].split())
    assert "written on silent rows" in log.text
