"""Works out a model's hints from a run's settings, before any weights load."""

import dataclasses
import hashlib
import json
import logging

from ultravox.engine.forward.llm_families import packed_family
from ultravox.evaluation.references.transcriber import whisper_language
from ultravox.model.chat.messages import Tool, listed_values
from ultravox.model.input_errors import InputError
from ultravox.model.listening.ctc_hints import ctc_head
from ultravox.model.listening.hint_config import HintConfig
from ultravox.model.listening.hint_decoder import read_whisper_settings
from ultravox.model.listening.hint_rescorer import ROLE, rescorer_backbone
from ultravox.model.listening.notes import MAX_HOT_WORDS
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.model.weights.model_files import current_revision, portable_id
from ultravox.training.setup.feature_settings import HintSettings

log = logging.getLogger(__name__)

_FROM_TOOLS = "tools"
_ONLY_WHISPERS = ("silence_secs", "context", "beams", "rescorer")
# What a model keeps of the settings.
_KEPT = [field.name for field in dataclasses.fields(HintConfig) if hasattr(HintSettings, field.name)]


def set_up_hints(wanted: HintSettings, config: UltravoxConfig) -> None:
    """Also fills in the settings that were left to the defaults or to model_load_dir."""
    if wanted.enabled is None:
        if not config.hint_config and wanted != HintSettings():
            raise InputError("hint_config has settings, but hints are off. Add enabled: true, or enabled: false.")
        wanted.enabled = bool(config.hint_config)
    if not wanted.enabled:
        config.hint_config = None
        return
    stored = config.hint_config or HintConfig(config.audio_model_id or "", config.audio_model_revision)
    if not stored.model:
        raise InputError("hint_config needs an audio_model that names a whole Whisper, or an encoder with a CTC head.")
    if not (is_whisper := config.audio_config.model_type == WHISPER):
        ctc_head(stored, config.audio_config)
        stored = dataclasses.replace(stored, silence_secs=0.0)
        for key in _ONLY_WHISPERS:
            if getattr(wanted, key) not in (None, "", getattr(stored, key)):
                raise InputError(f"hint_config.{key} is for Whisper's decoder, and these hints are CTC's. Remove it.")
    if config.pad_audio_to_30s:
        raise InputError("pad_audio_to_30s is for llama.cpp, which cannot make hints. Set hint_config.enabled false.")
    wanted.language = whisper_language(wanted.language)
    if wanted.rescorer:
        wanted.rescorer = portable_id(wanted.rescorer)
        stored = dataclasses.replace(stored, rescorer_revision=current_revision(wanted.rescorer, ROLE))
    for key in _KEPT:
        setattr(wanted, key, getattr(stored, key) if getattr(wanted, key) is None else getattr(wanted, key))
    if wanted.tool_spelling and not wanted.lowercase:
        raise InputError("hint_config.tool_spelling marks the tools' values in a lower-case hint. Set lowercase too.")
    if is_whisper:
        read_whisper_settings(stored.model, stored.revision, wanted.language)
    config.hint_config = dataclasses.replace(stored, **{key: getattr(wanted, key) for key in _KEPT})
    if wanted.rescorer:
        if packed_family(rescorer := rescorer_backbone(config.hint_config).config) is None:
            raise InputError(
                f"{ROLE} is a '{rescorer.model_type}' model, and must be of a packed family, such as Llama."
            )
        if wanted.beams == 1:
            raise InputError(
                "hint_config.rescorer chooses among beams. Raise hint_config.beams, or set the rescorer to ''."
            )


def tool_terms(tools: list[Tool], most: int) -> list[str]:
    """Up to `most` of the values, in which each word of them all occurs. Those that add most for their size lead."""
    values = [value.replace("_", " ").split() for value in listed_values(tools)]
    unseen, chosen = {word for value in values for word in value}, list[str]()
    while unseen and len(chosen) < most:
        best = max(values, key=lambda value: len(unseen.intersection(value)) / (len(value) + 1))
        chosen.append(" ".join(best))
        unseen.difference_update(best)
    return chosen


def fill_in_context(config: UltravoxConfig) -> None:
    """For `context: tools`, once the model has the tools of its training rows. Whisper learns their spelling."""
    if not config.hint_config or config.hint_config.context != _FROM_TOOLS:
        return
    terms = tool_terms(config.default_tools or [], MAX_HOT_WORDS)
    config.hint_config = dataclasses.replace(config.hint_config, context=", ".join(terms) + "." if terms else None)
    if terms:
        log.info("Whisper's context lists values of the tools: %.200s", config.hint_config.context)
    else:
        log.warning("Whisper gets no context, as the training rows share no tools that list text values in an enum.")


def hint_sources(config: UltravoxConfig) -> dict[str, str | None]:
    """What the hints depend on beside the settings and Whisper's weights."""
    if not (hints := config.hint_config) or config.audio_config.model_type != WHISPER:
        return {}
    stored = read_whisper_settings(hints.model, hints.revision, hints.language).to_diff_dict()
    text = json.dumps({key: value for key, value in stored.items() if key != "transformers_version"}, sort_keys=True)
    return {
        "the revision of hint_config.rescorer": hints.rescorer and hints.rescorer_revision,
        "the checksum of Whisper's generation config": hashlib.sha256(text.encode()).hexdigest()[:16],
    }
