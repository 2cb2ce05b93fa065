"""Labels recordings with Whisper."""

from typing import Any

import numpy as np

from ultravox.data.data_set import Row
from ultravox.evaluation.references.transcriber import Transcriber
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, Values, model_version, plain_columns
from ultravox.preparing.settings import TranscribeSettings


def run(settings: TranscribeSettings) -> None:
    job = Job(settings)
    transcriber = Transcriber(settings.model, settings.language, settings.device, settings.data_type)

    def read(row: Row, index: int) -> tuple[Values, list[np.ndarray]]:
        values = plain_columns(row)
        if not values["audio"]:
            raise InputError("The row has no audio.")
        clips = [] if values.get("text") else [clip.read(row.max_seconds) for clip in values["audio"]]
        if any(not clip.any() for clip in clips):
            raise InputError("The audio is silent, and Whisper would invent its words.")
        return job.manifest_row(values, index), clips

    def finish(batch: list[Any]) -> list[Values]:
        texts = iter(transcriber([clip for _, clips in batch for clip in clips]))
        for values, clips in batch:
            if heard := [next(texts) for _ in clips]:
                values["text"] = heard[0] if len(heard) == 1 else heard
                values["text_source"] = f"model-labelled: {settings.model}"
                values["duration"] = sum(map(len, clips)) / SAMPLE_RATE
        return [values for values, _ in batch]

    with job.run("Transcribing", settings.batch_size, read, finish, model_version(settings.model)) as results:
        job.write(job.output.name, results())
