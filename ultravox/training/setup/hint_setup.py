"""Works out a model's hints from a run's settings, before any weights load."""

from ultravox.inference.transcriber import whisper_language
from ultravox.model.audio_encoders import WHISPER
from ultravox.model.hint_decoder import read_whisper_settings
from ultravox.model.input_errors import InputError
from ultravox.model.ultravox_config import UltravoxConfig
from ultravox.training.setup.feature_settings import HintSettings

# What a model keeps, with its value in a new one.
_KEPT = {"language": None, "lowercase": False, "template": "\nTranscript: {hint}", "silence_secs": 3.0}


def set_up_hints(wanted: HintSettings, config: UltravoxConfig) -> None:
    """Also fills in the settings that were left to the defaults or to model_load_dir."""
    if wanted.enabled is None:
        if not config.hint_config and wanted != HintSettings():
            raise InputError("hint_config has settings, but hints are off. Add enabled: true, or enabled: false.")
        wanted.enabled = bool(config.hint_config)
    if not wanted.enabled:
        config.hint_config = None
        return
    # The model names Whisper a second time, since an export may hold a changed encoder in place of its id.
    stored = config.hint_config or _KEPT | {"model": config.audio_model_id, "revision": config.audio_model_revision}
    if config.audio_config.model_type != WHISPER or not stored["model"]:
        raise InputError("hint_config needs an audio_model that names a whole Whisper model.")
    if config.pad_audio_to_30s:
        raise InputError("pad_audio_to_30s is for llama.cpp, which cannot make hints. Set hint_config.enabled false.")
    wanted.language = whisper_language(wanted.language)
    for key in _KEPT:
        setattr(wanted, key, stored[key] if getattr(wanted, key) is None else getattr(wanted, key))
    read_whisper_settings(str(stored["model"]), stored["revision"], wanted.language)  # type: ignore[arg-type]
    config.hint_config = stored | {key: getattr(wanted, key) for key in _KEPT}
