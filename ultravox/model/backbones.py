"""Loads the encoder and the LLM, straight into the wanted dtype and with their randomness off."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from .audio_encoders import WHISPER
from .input_errors import InputError, first_line
from .model_files import check_revision, hub_revision
from .ultravox_config import UltravoxConfig

_RANDOM_RATE = re.compile(r"dropout|layerdrop|pdrop|mask_(time|feature)_prob|jitter_noise")


class SpeechEncoder(WhisperEncoder):
    """Whisper's encoder alone, so that its decoder is never read."""

    _keys_to_ignore_on_load_unexpected = ["decoder", "proj_out"]  # noqa: RUF012


@dataclass(frozen=True)
class Backbone:
    """Where one backbone comes from. `attribute` is its name in the model, `role` its name in settings."""

    attribute: str
    role: str
    config: Any
    source: str | None
    revision: str | None

    @property
    def model_class(self) -> Any:
        if self.attribute == "audio_tower":
            return SpeechEncoder if self.config.model_type == WHISPER else transformers.MODEL_MAPPING[type(self.config)]
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise InputError(f"text_model is a '{self.config.model_type}' model, which is not a causal LM.")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]

    @property
    def key_mapping(self) -> dict[str, str] | None:
        return {r"^(?:model\.)?encoder\.": ""} if self.config.model_type == WHISPER else None

    def quiet_config(self) -> Any:
        """A copy without dropout, LayerDrop or SpecAugment, which would make ranks and resumed runs differ."""
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config(decoder=True)):
            for name, value in list(vars(part).items()):
                if _RANDOM_RATE.search(name) and isinstance(value, float):
                    setattr(part, name, 0.0)
        wanted = self.model_class.config_class
        return config if wanted is None or isinstance(config, wanted) else config.get_text_config()

    def build(self, dtype: torch.dtype) -> Any:
        """Random weights, or none at all under `torch.device("meta")`."""
        return self.model_class._from_config(self.quiet_config(), dtype=dtype).requires_grad_(False).eval()

    def load(self, dtype: torch.dtype, stored: dict[str, Any] | None = None, **options: Any) -> Any:
        """Load from the id or, if there is none, from `stored`: lazy tensors under the backbone's own names."""
        if self.source is None:
            options["state_dict"] = {name: tensor[...] for name, tensor in (stored or {}).items()}
        else:
            check_revision(self.source, self.role, self.revision)
            options.update(revision=hub_revision(self.revision) or "main", key_mapping=self.key_mapping)
        try:
            model, report = self.model_class.from_pretrained(
                self.source, config=self.quiet_config(), dtype=dtype, output_loading_info=True, **options
            )
        except OSError as error:
            raise InputError(f"Cannot load the weights of {self.role} '{self.source}': {first_line(error)}") from error
        self.check_complete(report["missing_keys"])
        return model.requires_grad_(False)

    def check_complete(self, missing: Any) -> None:
        if missing:
            raise InputError(
                f"{self.role} '{self.source or 'in the checkpoint'}' lacks {len(missing)} tensors, such as "
                f"{min(missing)}. They would be left random, so use a complete model."
            )


def backbones_of(config: UltravoxConfig) -> tuple[Backbone, Backbone]:
    if config.audio_config is None or config.text_config is None:
        raise InputError("The config needs audio_model_id or audio_config, and text_model_id or text_config.")
    return (
        Backbone("audio_tower", "audio_model", config.audio_config, config.audio_model_id, config.audio_model_revision),
        Backbone("language_model", "text_model", config.text_config, config.text_model_id, config.text_model_revision),
    )
