"""What a line or a codec does to the sound that passes through it."""

import io

import numpy as np

from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio, resample
from ultravox.model.input_errors import require

_TELEPHONE_RATE = 8000


def _fit(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def amplified(samples: np.ndarray, gain_db: float) -> np.ndarray:
    return (samples * 10 ** (gain_db / 20)).clip(-1, 1)


def narrowed(samples: np.ndarray) -> np.ndarray:
    narrow = resample(samples, SAMPLE_RATE, _TELEPHONE_RATE)
    return _fit(resample(narrow, _TELEPHONE_RATE, SAMPLE_RATE), len(samples))


def band_passed(samples: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    from scipy import signal  # most of a second, in every worker

    return signal.sosfilt(signal.butter(6, [low_hz, high_hz], "bandpass", fs=SAMPLE_RATE, output="sos"), samples)


def through_codec(samples: np.ndarray, container_format: str, codec: str, kbps: float | None = None) -> np.ndarray:
    av = require("av", "Codec augmentation")
    with av.open(file := io.BytesIO(), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        if kbps:
            stream.bit_rate = round(kbps * 1000)
        frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return _fit(read_audio(file.getvalue()), len(samples))
