"""Loads the encoder and the LLM, straight into the wanted dtype and with their randomness off."""

import contextlib
import copy
import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from ultravox.model.input_errors import InputError, first_line, require
from ultravox.model.network.audio_llms import AUDIO_LLMS
from ultravox.model.network.config import ACCESS_OPTIONS, AUDIO_LLM_TYPES, UltravoxConfig, hub_options_of
from ultravox.model.network.encoders import WHISPER, encoder_family
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.model_files import check_revision, hub_revision, open_weights
from ultravox.model.weights.published_layout import name_in_composite, optional_json, published_adapters, published_lora
from ultravox.model.weights.quantized_layers import NF4, is_packed, packed_layer, stored_key
from ultravox.model.weights.stored_formats import (
    declared_quantization,
    format_name,
    is_weight_scale,
    is_widened,
    widened,
)

# Named outright, as this code also runs from a saved folder.
log = logging.getLogger("ultravox.model")

_RANDOM_RATE = re.compile(r"dropout|layerdrop|pdrop|mask_(time|feature)_prob|jitter_noise")
# Of these multimodal models only the text model is built, and their towers are never read.
TEXT_MODEL_ONLY = ("gemma3n", "gemma4", "gemma4_unified", "mistral3")
_TEXT_MODEL = re.compile(r"^(?:model\.language_model|language_model\.model)\.")
_TOWER = re.compile(r"(?:model\.)?(?:(?:vision|audio)_\w+|embed_(?:vision|audio)|multi_modal_projector)\.")


@dataclass(frozen=True)
class Backbone:
    """Where one backbone comes from. `attribute` is its name in the model, `role` its name in settings.

    `whole` is the family of the audio LLM that it is a part of, if it is one.
    """

    attribute: str
    role: str
    config: Any
    source: str | None
    revision: str | None
    quantization: dict[str, Any] | None = None
    whole: Any = None

    @property
    def model_class(self) -> Any:
        if self.attribute == "audio_tower":
            return (self.whole or encoder_family(self.config)).model_class(self.config)
        config = self.config.get_text_config() if self._is_text_model_only else self.config
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise InputError(f"{self.role} is a '{self.config.model_type}' model, which is not a causal LM.")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    @property
    def _is_text_model_only(self) -> bool:
        return self.config.model_type in TEXT_MODEL_ONLY

    @property
    def _is_picked_out(self) -> bool:
        """Whether its source holds more than it, in a way that only we know."""
        has_prefix = self.attribute == "audio_tower" and not self.whole and encoder_family(self.config).prefix
        return bool(self.whole or has_prefix)

    def _picked_out(self, stored: dict[str, Any]) -> dict[str, Any]:
        if self.whole:
            stored = {name_in_composite(self.whole, name) or "": tensor for name, tensor in stored.items()}
        prefix = re.compile(rf"^{self.attribute if self.whole else encoder_family(self.config).prefix}\.")
        return {prefix.sub("", name): tensor for name, tensor in stored.items() if prefix.match(name)} or stored

    @property
    def _title(self) -> str:
        return f"{self.role} '{self.source or 'in the checkpoint'}'"

    def _own_name(self, stored_name: str) -> str | None:
        """None for a tensor of a part that is not built."""
        if not self._is_text_model_only:
            return stored_name
        if _TOWER.match(stored_name):
            return None
        return _TEXT_MODEL.sub("model.", stored_name).removeprefix("language_model.")

    def name_in_model(self, name: str) -> str | None:
        """For a tensor of a checkpoint, which may have been saved with the whole multimodal model around its LLM."""
        owner, _, rest = name.partition(".")
        if owner != self.attribute:
            return name
        return (own := self._own_name(rest)) and f"{owner}.{own}"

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
            if is_widened(declared_quantization(self.config)):
                vars(part).pop("quantization_config", None)
        wanted = self.model_class.config_class
        return config if wanted is None or isinstance(config, wanted) else config.get_text_config()

    def build(self, dtype: torch.dtype) -> Any:
        """Random weights, or none at all under `torch.device("meta")`."""
        return self.model_class._from_config(self.quiet_config(), dtype=dtype).requires_grad_(False).eval()

    def load(self, dtype: torch.dtype, stored: dict[str, Any] | None = None, **options: Any) -> Any:
        """Load from the id or, if there is none, from `stored`: lazy tensors under the backbone's own names."""
        if is_packed(self.quantization):
            return self._load_packed(dtype, stored or {}, options)
        declared = declared_quantization(self.config)
        if self.quantization or self._is_text_model_only:
            self.check_readable()
        if declared and not is_widened(declared):
            if not AutoHfQuantizer.supports_quant_method(declared):  # transformers would only warn
                raise self._unreadable("transformers does not know")
            if self.source is None:
                return self._load(None, dtype, state_dict=dict(stored or {}), **options)
        elif self.source is None or self._is_text_model_only or self._is_picked_out or declared:
            return self._load_lazily(dtype, stored or {}, options)
        check_revision(self.source, self.role, self.revision)
        revision = hub_revision(self.revision) or "main"
        return self._load(self.source, dtype, revision=revision, key_mapping=self.key_mapping, **options)

    def _load_lazily(self, dtype: torch.dtype, stored: dict[str, Any], options: dict[str, Any]) -> Any:
        hub_options = hub_options_of(options, ACCESS_OPTIONS)
        model = self._load(None, dtype, state_dict=self.lazy_weights(stored, dtype, **hub_options), **options)
        self.read_generation_config(model, **hub_options)
        return model

    def _load(self, source: str | None, dtype: torch.dtype, **options: Any) -> Any:
        options.setdefault("use_kernels", False)  # on a GPU, transformers would fetch code from the Hub, and run it
        try:
            model, report = self.model_class.from_pretrained(
                source, config=self.quiet_config(), dtype=dtype, output_loading_info=True, **options
            )
        except OSError as error:
            raise InputError(f"Cannot load the weights of {self.role} '{self.source}': {first_line(error)}") from error
        except ImportError as error:
            if not declared_quantization(self.config):
                raise
            raise self._unreadable(f"needs another package ({first_line(error)})") from error
        if source and not declared_quantization(self.config) and any(map(is_weight_scale, report["unexpected_keys"])):
            del model, options["revision"], options["key_mapping"]  # its config did not say that it has scales
            return self._load_lazily(dtype, {}, options)
        self.check_complete(report["missing_keys"])
        return model.requires_grad_(False)

    def _unreadable(self, reason: str) -> InputError:
        name = format_name(declared_quantization(self.config))
        return InputError(f"{self._title} is stored in {name}, which {reason}. Use the model's bfloat16 release.")

    def check_readable(self) -> None:
        """Refuses a format that only transformers' own quantized layers can hold."""
        if (declared := declared_quantization(self.config)) and not is_widened(declared):
            raise self._unreadable("cannot be sharded, quantized again, or taken out of a multimodal model")

    def lazy_weights(self, stored: dict[str, Any], dtype: torch.dtype, **hub_options: Any) -> dict[str, Any]:
        """The id's tensors, or else `stored`. Any in FP8 or MXFP4 are read as `dtype`."""
        self.check_readable()
        if self.source is not None:
            check_revision(self.source, self.role, self.revision)
            stored = open_weights(self.source, revision=hub_revision(self.revision), **hub_options)
            stored = self._picked_out(stored) if self._is_picked_out else stored
        stored = {own: tensor for name, tensor in stored.items() if (own := self._own_name(name))}
        declared, table = declared_quantization(self.config), stored.get("model.embed_tokens.weight")
        if declared:
            log.info("%s is stored in %s, and is held in %s.", self._title, format_name(declared), dtype)
        stored = widened(stored, declared, dtype, self._title)
        if self._is_text_model_only and table is not None and self._only_the_whole_is_tied:
            stored.setdefault("lm_head.weight", table)
        return stored

    @property
    def _only_the_whole_is_tied(self) -> bool:
        return self.config.tie_word_embeddings and not self.config.get_text_config().tie_word_embeddings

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
        stored, layers, stand_ins = self.lazy_weights(stored, dtype, **hub_options), {}, {}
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
                f"{self._title} lacks {len(missing)} tensors, such as "
                f"{min(missing)}. They would be left random, so use a complete model."
            )


def backbones_of(config: UltravoxConfig) -> tuple[Backbone, Backbone]:
    if config.audio_config is None or config.text_config is None:
        raise InputError("The config needs audio_model_id or audio_config, and text_model_id or text_config.")
    whole = config.encoder if config.audio_llm else None
    audio = (config.audio_config, config.audio_model_id, config.audio_model_revision, None)
    text = (config.text_config, config.text_model_id, config.text_model_revision, config.text_model_quantization)
    return Backbone("audio_tower", "audio_model", *audio, whole), Backbone("language_model", "text_model", *text, whole)


def check_quantizable(config: UltravoxConfig, mode: str) -> list[str]:
    """The names of the layers that would be quantized."""
    require("bitsandbytes" if mode == NF4 else "torchao", f"Quantizing ({mode})")
    (llm := backbones_of(config)[1]).check_readable()
    with torch.device("meta"):
        return list(quantized_linears(llm.build(torch.float32)))


def open_checkpoint(source: str, **hub_options: Any) -> dict[str, Any]:
    """The lazy tensors that a model lays over its backbones. A published audio LLM's are its projector and adapter."""
    weights, kind = (
        open_weights(source, **hub_options),
        optional_json(source, "config.json", **hub_options).get("model_type"),
    )
    if kind not in AUDIO_LLM_TYPES:
        return weights
    named = {name_in_composite(AUDIO_LLMS[kind], name) or "": tensor for name, tensor in weights.items()}
    adapters = published_lora(source, **hub_options) and published_adapters(AUDIO_LLMS[kind], source, **hub_options)
    return {name: tensor for name, tensor in named.items() if name.startswith("multi_modal")} | (adapters or {})
