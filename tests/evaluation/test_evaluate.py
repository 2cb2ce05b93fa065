import json

import jiwer
import pytest
import sacrebleu

from tests import runs
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import evaluate, infer
from ultravox.data.settings import EvalConfig
from ultravox.evaluation.metrics import score
from ultravox.model.input_errors import InputError


def scored(metric, language, reference, prediction):
    return score(EvalConfig(metric, {"lang_id": language}), [reference], [prediction])


def test_fixed_pairs_get_their_known_scores():
    english = scored("wer", "en", "It's twenty two, Mr. Lee.", "it is 22 mister lee")
    assert (english["wer"], english["wer_raw"]) == (0, jiwer.wer("it's twenty two, mr. lee.", "it is 22 mister lee"))
    assert scored("wer", "de", "Grüße aus Köln!", "grüße aus Bonn")["wer"] == pytest.approx(1 / 3)
    assert (
        scored("wer", "zh-CN", "今天天气很好", "今天天气不好")["wer"]
        == scored("cer", "zh", "今天天气很好", "今天天气不好")["cer"]
        == pytest.approx(1 / 6)
    )
    chinese = scored("bleu", "zh", "今天天气很好", "今天天气不好")
    assert chinese["bleu"] == sacrebleu.corpus_bleu(["今天天气不好"], [["今天天气很好"]], tokenize="zh").score > 0
    assert "tok:zh" in chinese["signature"]
    assert (
        scored("chrf", "de", "Guten Tag", "Guten Abend")["chrf"]
        == sacrebleu.corpus_chrf(["Guten Abend"], [["Guten Tag"]]).score
    )
    assert [scored(name, "en", "((noise))", "It is ((Noise))")[name] for name in ("exact_match", "partial_match")] == [
        0,
        1,
    ]


def test_predictions_are_the_same_and_in_order_in_any_batch_and_under_fsdp(overfitted, tmp_path):
    rows = spoken_rows(tmp_path, 6)
    rows += [{"audio": "absent.wav", "text": "go"}, {"prompt": "go", "response": "Up <|audio|>"}]
    manifest, found = write_rows(tmp_path / "rows.jsonl", rows), []
    for name, flags in {"one": ["1"], "all": ["16"], "fsdp": ["3", "--use_fsdp"]}.items():
        words = ["--model", str(overfitted[0]), "--eval_sets", manifest, "--output_dir", str(tmp_path / name)]
        assert (
            evaluate.main([*words, "--data_type", "float32", "--eval_max_tokens", "9", "--eval_batch_size", *flags])
            == 0
        )
        found.append(read_rows(tmp_path / name / "predictions.jsonl"))
    assert found[0] == found[1] == found[2]
    references, predictions = ([row[key] for row in found[0]] for key in ("reference", "prediction"))
    assert references == [row["text"] for row in rows[:6]] + ["Up <|audio|>"]
    assert predictions[:4] == references[:4]
    results = json.loads((tmp_path / "fsdp/results.json").read_text())[manifest]
    assert (results["samples"], results["skipped"]) == (7, 1)
    assert results["wer_raw"] == jiwer.wer([text.lower() for text in references], predictions) > 0


def test_train_scores_eval_sets_at_the_end_and_logs_them(overfitted, tmp_path):
    folder, manifest = overfitted
    run = runs.train(tmp_path, manifest, model_load_dir=folder, eval_sets=manifest, max_steps=1, lr=0)
    assert runs.figures(run, f"eval/{manifest}/wer") == [0]


def test_infer_streams_the_reply_and_refuses_a_prompt_without_its_clip(overfitted, capsys):
    folder, manifest = overfitted
    words = ["--model", str(folder), "--audio", manifest.replace("rows.jsonl", "3.wav"), "--data_type", "float32"]
    infer.main(words)
    assert capsys.readouterr().out == read_rows(manifest)[3]["text"] + "\n"
    with pytest.raises(InputError, match=r"0 <\|audio\|> placeholder\(s\) for 1 audio clip"):
        infer.main([*words, "--prompt", "What is this?"])
