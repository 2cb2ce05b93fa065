"""Labels recordings with Whisper."""

import textwrap
import zlib
from typing import Any

import numpy as np

from ultravox.data.data_set import Row
from ultravox.evaluation.references.transcriber import Transcriber
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, Values, model_version, plain_columns
from ultravox.preparing.settings import TranscribeSettings
from ultravox.preparing.speech_spans import has_speech
from ultravox.runtime.hardware import choose_device
from ultravox.runtime.ranks import join_ranks

# Whisper's own sign of a loop is a text that compresses this well. Long speech does too, so it is judged in parts.
_LOOP_COMPRESSION, _PART_CHARACTERS = 2.4, 400


def _is_loop(text: str) -> bool:
    parts = textwrap.wrap(text, _PART_CHARACTERS)
    return any(len(part) > _LOOP_COMPRESSION * len(zlib.compress(part.encode())) for part in parts)


def run(settings: TranscribeSettings) -> None:
    ranks = join_ranks(choose_device(settings.device))
    job = Job(settings, ranks=ranks)
    transcriber = Transcriber(settings.model, settings.language, ranks.device, settings.data_type)

    def read(row: Row, index: int) -> tuple[Values, list[np.ndarray]]:
        values = plain_columns(row)
        if not values["audio"]:
            raise InputError("The row has no audio.")
        is_labelled = values.get("text") not in (None, [])  # an empty text is the label of a clip with no speech
        clips = [] if is_labelled else [clip.read(row.max_seconds) for clip in values["audio"]]
        # Not by Whisper's own chance of no speech, which some models always put near 0.
        if not all(map(has_speech, clips)):
            raise InputError("No speech was found in the audio, and Whisper would invent its words.")
        return job.manifest_row(values, index), clips

    def labelled(values: Values, clips: list[np.ndarray], heard: list[str]) -> Values | InputError:
        if faulty := [text for text in heard if not any(map(str.isalnum, text)) or _is_loop(text)]:
            return InputError(f"Whisper wrote no words, or went into a loop: {faulty[0]!r:.200}")
        if clips:
            values["text"] = heard[0] if len(heard) == 1 else heard
            values["text_source"] = f"model-labelled: {settings.model}"
            values["duration"] = sum(map(len, clips)) / SAMPLE_RATE
        return values

    def finish(batch: list[Any]) -> list[Values | InputError]:
        texts = iter(transcriber([clip for _, clips in batch for clip in clips]))
        return [labelled(values, clips, [next(texts) for _ in clips]) for values, clips in batch]

    with job.run("Transcribing", settings.batch_size, read, finish, model_version(settings.model)) as results:
        job.write(job.output.name, results())
