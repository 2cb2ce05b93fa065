"""Scores sets, and writes results.json, predictions.jsonl and report.html."""

import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import DataSet, SkippedRow
from ultravox.data.skip_log import too_many_skipped
from ultravox.evaluation.answering import Answerer, Answers, Asked, Respond
from ultravox.evaluation.groups import check_column, group_scores
from ultravox.evaluation.metrics.languages import language_of
from ultravox.evaluation.metrics.registry import TRANSCRIPT_METRICS, measure, metric_for, read_metric
from ultravox.evaluation.references.transcriber import Transcriber, whisper_language
from ultravox.evaluation.report import SetReport, render_report, worst_rows
from ultravox.model.chat.messages import as_literal, with_transcripts
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.runs.history import RESULTS_FILE
from ultravox.runtime.outputs import write_report

log = logging.getLogger(__name__)

_SKIPS_WARNED_OF = 20


def check_scoring(sets: list[DataSet], references: Sequence[str], group_by: str | None, config: UltravoxConfig) -> None:
    for data_set in sets:
        metric, args = read_metric(data_set.entry.eval_config)
        if "cascade" in references or ("whisper" in references and metric in TRANSCRIPT_METRICS):
            whisper_language(_spoken_language(metric, args))
    names = [data_set.entry.name for data_set in sets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"eval_sets names {repeated[0]} twice.")
    for line in {"whisper", "cascade"} & set(references):
        if not (config.audio_model_id and config.audio_config.model_type == WHISPER):
            raise InputError(f"eval_references {line} needs a model whose audio_model_id names a whole Whisper model.")
    if group_by and sets:
        check_column(sets, group_by)


def _spoken_language(metric: str, args: dict[str, Any]) -> str | None:
    """A translation's lang_id is that of the reply."""
    return None if metric in ("bleu", "chrf") else language_of(args)


def _transcripts(transcriber: Transcriber, requests: list[Asked]) -> list[list[str]]:
    clips: list[Any] = [clip for one in requests for clip in one.request.waveforms]
    texts = iter(transcriber(clips))
    return [[next(texts) for _ in one.request.waveforms] for one in requests]


def _transcribe(transcriber: Transcriber, requests: list[Asked]) -> list[Reply]:
    return [Reply.in_words(" ".join(texts)) for texts in _transcripts(transcriber, requests)]


def _beside_llm(answers: Answers, llm: Answers, needed: bool) -> Answers:
    """Gives each answer the LLM's own. Where that is `needed`, a row which the LLM could not read is skipped."""
    skipped: dict[int, SkippedRow] = (llm.skipped if needed else {}) | answers.skipped
    answered = {
        place: dataclasses.replace(answer, from_text=llm.answered[place].message) if place in llm.answered else answer
        for place, answer in answers.answered.items()
        if place[0] not in skipped
    }
    return dataclasses.replace(answers, answered=answered, skipped=skipped)


@dataclass(frozen=True)
class Evaluator:
    answerer: Answerer
    respond: Respond
    references: Sequence[str]
    max_skipped_share: float
    group_by: str | None = None

    def _cascade(self, transcriber: Transcriber, requests: list[Asked]) -> list[Reply]:
        asked = []
        for one, texts in zip(requests, _transcripts(transcriber, requests), strict=True):
            turns = with_transcripts(one.request.turns, list(map(as_literal, texts)))
            request = dataclasses.replace(one.request, turns=turns, waveforms=[])
            asked.append(Asked(request, list(self.answerer.preparer.check(request))))
        return self.respond(asked)

    def _transcriber(self, language: str | None) -> Transcriber:
        config, device = self.answerer.preparer.config, self.answerer.ranks.device
        data_type = str(config.dtype).removeprefix("torch.")
        return Transcriber(str(config.audio_model_id), language, device, data_type, config.audio_model_revision)

    def _reference_answers(self, data_set: DataSet) -> dict[str, Answers]:
        name, (metric, args), lines = data_set.entry.name, read_metric(data_set.entry.eval_config), {}
        transcriber = functools.cache(lambda: self._transcriber(_spoken_language(metric, args)))
        if "whisper" in self.references and metric not in TRANSCRIPT_METRICS:
            log.warning("%s gets no Whisper line: Whisper only transcribes, and the set is scored by %s.", name, metric)
        elif "whisper" in self.references:
            respond = functools.partial(_transcribe, transcriber())
            lines["whisper"] = self.answerer.answer(data_set, f"{name} with Whisper", respond)
        if "llm" in self.references or metric == "agreement":
            lines["llm"] = self.answerer.answer(data_set, f"{name} from text", self.respond, from_text=True)
        if "cascade" in self.references:
            respond = functools.partial(self._cascade, transcriber())
            lines["cascade"] = self.answerer.answer(data_set, f"{name} as a cascade", respond)
        for line, answers in lines.items():
            if answers.skipped and not answers.answered:
                example = answers.skipped[min(answers.skipped)]
                log.warning("%s gets no %s line, as no row can be used for it. For example, %s", name, line, example)
        return lines

    def _answer(self, data_set: DataSet) -> tuple[DataSet, Answers, dict[str, Answers]]:
        """The set comes back with its metric settled, so that every line is scored by the same."""
        answers = self.answerer.answer(data_set, data_set.entry.name, self.respond)
        metric = metric_for(data_set.entry.eval_config, answers.answered.values())
        data_set = dataclasses.replace(data_set, entry=dataclasses.replace(data_set.entry, eval_config=metric))
        lines = self._reference_answers(data_set)
        if "llm" in lines:
            llm, needed = lines["llm"], read_metric(metric)[0] == "agreement"
            answers = _beside_llm(answers, llm, needed)
            lines = {line: _beside_llm(own, llm, needed) for line, own in lines.items()}
        if len(answers.skipped) > self.max_skipped_share * data_set.size:  # the score would not be this set's
            example = answers.skipped[min(answers.skipped)]
            raise too_many_skipped(len(answers.skipped), data_set.size, self.max_skipped_share, example)
        return data_set, answers, {line: own for line, own in lines.items() if own.answered}

    def _score(self, data_set: DataSet, label: str, answers: Answers) -> tuple[dict[str, Any], Any]:
        if not answers.answered:
            raise InputError(f"No row of {label} can be scored. For example, {answers.skipped[min(answers.skipped)]}")
        rows = [answers.answered[index] for index in sorted(answers.answered)]
        scores, measurement = measure(data_set.entry.eval_config, rows)
        scores |= {"samples": len(rows), "skipped": len(answers.skipped), "seconds": answers.seconds}
        scores["cut_off"] = sum(row.message["finish_reason"] == "length" for row in rows)
        if answers.audio_seconds:
            scores["real_time_factor"] = answers.seconds / answers.audio_seconds
        metric = next(iter(scores))
        low, high = scores[f"{metric}_ci95"]
        log.info(
            "%s, %d rows: %s %.4f (95%% interval %.4f to %.4f)", label, len(rows), metric, scores[metric], low, high
        )
        for other in measurement.beside:
            log.info("%s: %s %.4f", label, other, scores[other])
        if scores["cut_off"]:
            log.warning(
                "%s: %d of the replies reached eval_max_tokens or looped, and were cut off.", label, scores["cut_off"]
            )
        if scores.get("words_on_silence"):
            log.warning("%s: %d word(s) were written on silent rows.", label, scores["words_on_silence"])
        if self.group_by:
            numbers = [index for index, _ in sorted(answers.answered)]
            scores |= {
                "group_by": self.group_by,
                "groups": group_scores(data_set, self.group_by, numbers, measurement, metric),
            }
        return scores, measurement

    def _report(self, data_set: DataSet, answers: Answers, lines: dict[str, Answers]) -> SetReport:
        name, skipped = data_set.entry.name, [answers.skipped[index] for index in sorted(answers.skipped)]
        scores, measurement = self._score(data_set, name, answers)
        for row in skipped[:_SKIPS_WARNED_OF]:
            log.warning("Skipped %s", row)
        if lines:
            labelled = ((line, f"{name}, reference line {line}") for line in lines)
            scores["references"] = {line: self._score(data_set, label, lines[line])[0] for line, label in labelled}

        def source(index: int) -> tuple[str, list[Any]]:
            record = data_set.row(index).record
            clips = self.answerer.waveforms(data_set, index, read_conversation(record, data_set.entry))
            return f"{Path(record.file).name}, line {record.line}", clips

        return SetReport(name, scores, worst_rows(answers.answered, measurement, source), skipped)

    def _write(self, work: list[tuple[DataSet, Answers, dict[str, Answers]]], folder: Path, page: Any) -> Any:
        rows = []
        for data_set, answers, lines in work:
            for place, answer in sorted(answers.answered.items()):
                row: dict[str, Any] = {"set": data_set.entry.name}
                row |= {"row": place[0], "turn": place[1]} if self.answerer.every_turn else {}
                row |= {"reference": answer.reference, "prediction": answer.prediction, "message": answer.message}
                row |= {} if answer.hint is None else {"hint": answer.hint}
                row |= {name: line.answered[place].prediction for name, line in lines.items() if place in line.answered}
                rows.append(json.dumps(row, ensure_ascii=False) + "\n")
        write_report(folder / "predictions.jsonl", "".join(rows))
        reports = [self._report(*one) for one in work]
        results = {report.name: report.scores for report in reports}
        write_report(folder / "report.html", render_report(reports, *page))
        write_report(folder / RESULTS_FILE, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
        log.info("Wrote %s, with predictions.jsonl and report.html beside it.", folder / RESULTS_FILE)
        return results

    def run(
        self, sets: list[DataSet], folder: Path, model_name: str, history: list[dict[str, float]]
    ) -> dict[str, dict[str, Any]]:
        """`history` is the lines of the run's metrics.jsonl, for the report's curves."""
        work = [self._answer(data_set) for data_set in sets]
        return self.answerer.ranks.on_first(lambda: self._write(work, folder, (model_name, history)))
