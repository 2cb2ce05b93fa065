"""Renders report.html: one file, with its audio inside, that runs no script and fetches nothing."""

import base64
import difflib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ultravox.data.data_set import SkippedRow
from ultravox.evaluation.charts import coverage_chart, loss_chart
from ultravox.evaluation.metrics.estimates import Answer, Measurement
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, without_breaks
from ultravox.model.input_errors import require

_WORST_ROWS = 20
_LONGEST_SECONDS = 60
_COUNTS = {
    "cut_off": "Replies that were cut off",
    "silent_rows": "Rows with no speech",
    "words_on_silence": "Words written on those",
    "hot_words_said": "Hot words that were said",
    "hot_words_invented": "Hot words written but not said",
}


@dataclass(frozen=True)
class WorstRow:
    """`differences` is stretches of words: (same, "", ""), or ("", missing, extra). `clips` is MP3s in base64."""

    place: str
    answer: Answer
    differences: list[tuple[str, str, str]]
    clips: list[str]
    notes: list[str]

    @property
    def prompt_pieces(self) -> list[str]:
        """The text before, between and after the clips."""
        return without_breaks(self.answer.prompt.split(AUDIO_PLACEHOLDER))


@dataclass(frozen=True)
class SetReport:
    name: str
    scores: dict[str, Any]
    worst: list[WorstRow]
    skipped: list[SkippedRow]


def _differences(reference: str, prediction: str) -> list[tuple[str, str, str]]:
    wanted, given, stretches = reference.split(), prediction.split(), []
    for kind, start, end, other_start, other_end in difflib.SequenceMatcher(None, wanted, given, False).get_opcodes():
        ours, theirs = " ".join(wanted[start:end]), " ".join(given[other_start:other_end])
        stretches.append((ours, "", "") if kind == "equal" else ("", ours, theirs))
    return stretches


def _mp3(waveform: np.ndarray) -> str:
    av, file = require("av", "The report"), io.BytesIO()
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream("libmp3lame", rate=SAMPLE_RATE, layout="mono", bit_rate=40_000)
        samples = np.ascontiguousarray(waveform[None, : _LONGEST_SECONDS * SAMPLE_RATE], np.float32)
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return base64.b64encode(file.getvalue()).decode()


def worst_rows(
    answers: dict[tuple[int, int], Answer],
    measurement: Measurement,
    source: Callable[[int], tuple[str, list[np.ndarray]]],
) -> list[WorstRow]:
    """`source` gives a row's place in its file, and its clips."""
    indices, faults, rows = sorted(answers), measurement.faults, {}
    ranked = sorted((at for at in range(len(indices)) if faults[at] > 0), key=lambda at: -faults[at])[:_WORST_ROWS]
    for at in sorted(ranked):  # a stream is cheap to read only forwards
        answer, (place, clips) = answers[indices[at]], source(indices[at][0])
        pair = measurement.compared[at] if measurement.compared else (answer.reference, answer.prediction)
        notes = measurement.notes[at] if measurement.notes else []
        rows[at] = WorstRow(place, answer, _differences(*pair), [_mp3(clip) for clip in clips], notes)
    return [rows[at] for at in ranked]


def render_report(sets: list[SetReport], model_name: str, history: list[dict[str, float]]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template("report.html.jinja", globals={"counts": _COUNTS, "coverage_chart": coverage_chart})
    return page.render(sets=sets, model_name=model_name, chart=loss_chart(history), longest_seconds=_LONGEST_SECONDS)
