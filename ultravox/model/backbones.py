"""Loads the encoder and the LLM, straight into the wanted dtype and with their randomness off."""

import contextlib
import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from .audio_encoders import WHISPER
from .input_errors import InputError, first_line
from .layer_lists import quantized_linears
from .model_files import check_revision, hub_revision, open_weights
from .quantized_layers import is_packed, packed_layer, stored_key
from .ultravox_config import UltravoxConfig, hub_options_of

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
    quantization: dict[str, Any] | None = None

    @property
    def model_class(self) -> Any:
        if self.attribute == "audio_tower":
            return SpeechEncoder if self.config.model_type == WHISPER else transformers.MODEL_MAPPING[type(self.config)]
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise InputError(f"{self.role} is a '{self.config.model_type}' model, which is not a causal LM.")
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
        if is_packed(self.quantization):
            return self._load_packed(dtype, stored or {}, options)
        if self.source is None:
            return self._load(
                None, dtype, state_dict={n: tensor[...] for n, tensor in (stored or {}).items()}, **options
            )
        check_revision(self.source, self.role, self.revision)
        revision = hub_revision(self.revision) or "main"
        return self._load(self.source, dtype, revision=revision, key_mapping=self.key_mapping, **options)

    def _load(self, source: str | None, dtype: torch.dtype, **options: Any) -> Any:
        try:
            model, report = self.model_class.from_pretrained(
                source, config=self.quiet_config(), dtype=dtype, output_loading_info=True, **options
            )
        except OSError as error:
            raise InputError(f"Cannot load the weights of {self.role} '{self.source}': {first_line(error)}") from error
        self.check_complete(report["missing_keys"])
        return model.requires_grad_(False)

    def lazy_weights(self, stored: dict[str, Any], **hub_options: Any) -> dict[str, Any]:
        if self.source is None:
            return dict(stored)
        check_revision(self.source, self.role, self.revision)
        return open_weights(self.source, revision=hub_revision(self.revision), **hub_options)

    def read_generation_config(self, model: Any, **hub_options: Any) -> None:
        """For a model that transformers did not load by its id. Without the file, config.json gives the stop tokens."""
        if self.source is not None and model.can_generate():
            with contextlib.suppress(OSError):
                options = {"revision": hub_revision(self.revision) or "main", **hub_options}
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.source, **options)

    def _load_packed(self, dtype: torch.dtype, stored: dict[str, Any], options: dict[str, Any]) -> Any:
        """Linear layers are packed one at a time, so the LLM never exists whole in a wider type."""
        place, hub_options = options.pop("device_map", "cpu"), hub_options_of(options)
        device = place.get("") if isinstance(place, dict) else place
        if device is None or str(device) in ("balanced", "balanced_low_0", "sequential"):
            raise InputError("A packed LLM loads onto one device. Give that as device_map.")
        device = (torch.accelerator.current_accelerator(check_available=True) or "cpu") if device == "auto" else device
        stored, layers, stand_ins = self.lazy_weights(stored, **hub_options), {}, {}
        with torch.device("meta"):
            linears = quantized_linears(self.build(dtype))
        for name, linear in linears.items():
            key, layer = stored_key(name, linear, stored), packed_layer(linear, self.quantization or {})
            layers[name] = layer.adopt(layer.read(stored, key, slice(None), device))
            stored.pop(f"{key}.scales", None)
            del stored[f"{key}.weight"]
            # One number, seen in the weight's shape, satisfies transformers' loader and takes no memory.
            stand_ins[f"{key}.weight"] = torch.zeros((), dtype=dtype).expand(linear.weight.shape)
        model = self._load(
            None, dtype, state_dict={n: tensor[...] for n, tensor in stored.items()} | stand_ins, **options
        )
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        self.read_generation_config(model, **hub_options)
        return model.to(device)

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
        Backbone(
            "language_model",
            "text_model",
            config.text_config,
            config.text_model_id,
            config.text_model_revision,
            config.text_model_quantization,
        ),
    )
