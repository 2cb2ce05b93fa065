"""The encoder, the projector and the LLM as one model, with the plain padded forward that exports run."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ultravox.model.carried_code import write_code
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.input_errors import InputError
from ultravox.model.listening.ctc_hints import CtcHints
from ultravox.model.listening.heard_clips import by_clip
from ultravox.model.listening.hint_config import Cue
from ultravox.model.listening.hint_decoder import HintDecoder
from ultravox.model.network.attention_kernels import without_cudnn_attention
from ultravox.model.network.config import ACCESS_OPTIONS, UltravoxConfig, hub_options_of
from ultravox.model.network.encoders import WHISPER, check_encoder
from ultravox.model.network.llm_inputs import embedding_arguments, prompt_swapped_in, with_per_layer_embeddings
from ultravox.model.network.projector import projector_of
from ultravox.model.steering.loop_guard import LoopGuard
from ultravox.model.steering.protocol import steer_rows
from ultravox.model.weights.backbones import backbones_of, open_checkpoint
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.lora_adapters import add_lora, has_lora, is_adapter, peft_name, plain_name
from ultravox.model.weights.quantized_layers import QAT
from ultravox.model.weights.rounded_layers import RoundedLinear, rounding_once
from ultravox.model.weights.wandb_artifacts import local_source

PROJECTOR = "multi_modal_projector"
_AUDIO_INPUTS = ("audio_values", "audio_lens", "audio_token_start_idx", "audio_batch_size")
_BACKBONE_OPTIONS = (*ACCESS_OPTIONS, "device_map", "attn_implementation", "use_kernels")


def stored_backbone_weights(weights: Mapping[str, Any], attribute: str) -> dict[str, Any]:
    """A checkpoint's tensors for one backbone, under the backbone's own names and without adapters."""
    return {
        plain_name(name).removeprefix(attribute + "."): tensor
        for name, tensor in weights.items()
        if name.startswith(attribute + ".") and not is_adapter(name)
    }


class UltravoxModel(transformers.PreTrainedModel):
    """A causal LM that reads projected audio in place of placeholder tokens.

    Its state dict holds only what the backbones' ids cannot give back: the projector, adapters, weights that train,
    and weights that a loaded checkpoint brought.
    """

    config_class = UltravoxConfig
    config: UltravoxConfig
    _supports_sdpa = True
    audio_tower: Any
    language_model: Any

    def __init__(self, config: UltravoxConfig, audio_tower: Any = None, language_model: Any = None) -> None:
        super().__init__(config)
        config.dtype = config.dtype or torch.float32
        audio, text = backbones_of(config)
        check_encoder(config)
        for backbone, module in ((audio, audio_tower), (text, language_model)):
            if module is None:
                module = backbone.load(config.dtype) if backbone.source else backbone.build(config.dtype)
            if has_lora(lora_config := getattr(config, f"{backbone.role}_lora_config")):
                add_lora(module, lora_config, backbone.role)
            if (quantization := backbone.quantization) and quantization["mode"] == QAT:
                for name in quantized_linears(module):
                    layer = RoundedLinear(module.get_submodule(name), quantization["bits"], quantization["group_size"])
                    module.set_submodule(name, layer)
            setattr(self, backbone.attribute, module)
        self.multi_modal_projector = projector_of(config).to(config.dtype)
        # Set when trained weights are held in fp32 beside narrower backbones.
        self.compute_dtype: torch.dtype | None = None
        self.brought_names: set[str] = set()
        self.hub_access: dict[str, Any] = {}
        self.all_tied_weights_keys: dict[str, str] = {}
        self._drop_sampling_defaults()
        self.register_state_dict_post_hook(_keep_only_own_weights)
        self.register_load_state_dict_pre_hook(_accept_checkpoint_names)
        self.register_load_state_dict_post_hook(_excuse_backbone_weights)

    def _drop_sampling_defaults(self) -> None:
        """An LLM's own temperature or repetition penalty would otherwise apply unasked."""
        given = self.language_model.generation_config.eos_token_id
        stops = [given] if isinstance(given, int) else list(given or [])
        stops = list(dict.fromkeys([*stops, *(self.config.stop_token_ids or [])]))
        self.generation_config = self.language_model.generation_config = transformers.GenerationConfig(
            eos_token_id=stops or None, pad_token_id=stops[0] if stops else None
        )

    @property
    def stop_ids(self) -> list[int]:
        given = self.generation_config.eos_token_id
        return [given] if isinstance(given, int) else list(given or [])

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], config: Any = None, **kwargs: Any
    ) -> "UltravoxModel":
        """Load a checkpoint. The stock loader is not used, as it would re-initialise the backbones as missing."""
        source, hub_options = local_source(str(pretrained_model_name_or_path)), hub_options_of(kwargs)
        if kwargs.get("quantization_config") is not None:
            raise InputError("from_pretrained does not take quantization_config. Use `ultravox export --quantize`.")
        config = copy.deepcopy(config) if config is not None else UltravoxConfig.read(source, **hub_options)
        config.name_or_path = source
        dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
        dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
        config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        weights = open_checkpoint(source, **hub_options)
        options = {name: kwargs[name] for name in _BACKBONE_OPTIONS if kwargs.get(name) is not None}
        audio_tower, language_model = (
            backbone.load(config.dtype, stored_backbone_weights(weights, backbone.attribute), **options)
            for backbone in backbones_of(config)
        )
        model = cls(config, audio_tower, language_model)
        model.hub_access = hub_options_of(kwargs, ACCESS_OPTIONS)
        model.multi_modal_projector.to(audio_tower.device)
        if hasattr(language_model, "hf_device_map"):
            model.hf_device_map = language_model.hf_device_map
        with torch.no_grad():
            tensors = model.tensors_by_plain_name()
            for name, stored in model.claim_checkpoint(weights).items():
                tensors[name].copy_(stored[...])
        return model.eval()

    def tensors_by_plain_name(self) -> dict[str, torch.Tensor]:
        named = [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        return {plain_name(name): tensor for name, tensor in named}

    def claim_checkpoint(self, weights: Mapping[str, Any], new_adapters: Iterable[str] = ()) -> dict[str, Any]:
        """Check a checkpoint's lazy tensors against the model, note them as brought, and return them by plain name.

        `new_adapters` names the backbones whose adapters the checkpoint need not hold.
        """
        tensors = self.tensors_by_plain_name()
        inline = tuple(backbone.attribute for backbone in backbones_of(self.config) if backbone.source is None)
        claimed, llm = {}, backbones_of(self.config)[1]
        for stored_name, stored in weights.items():
            if (name := llm.name_in_model(plain_name(stored_name))) is None:
                continue
            if name not in tensors:
                if name.startswith(inline) and not is_adapter(name):
                    continue  # transformers renamed or fused it when it loaded that backbone
                raise InputError(f"The checkpoint holds {stored_name}, which its config.json gives no place for.")
            if tuple(stored.get_shape()) != tuple(tensors[name].shape):
                raise InputError(
                    f"The checkpoint's {stored_name} has shape {tuple(stored.get_shape())}, but its config.json "
                    f"calls for {tuple(tensors[name].shape)}."
                )
            claimed[name] = stored
        for name in tensors.keys() - claimed.keys():
            if name.startswith(PROJECTOR) or (is_adapter(name) and not name.startswith(tuple(new_adapters))):
                raise InputError(f"The checkpoint lacks {name}, which its config.json calls for.")
        self.brought_names |= claimed.keys()
        return claimed

    def save_definition(self, folder: str | os.PathLike[str]) -> None:
        """Write all but the weights: the configs, and the code that loads them without this package."""
        self.config.dtype = self.dtype
        self.config.architectures = ["UltravoxModel"]
        self.config.save_pretrained(folder)
        self.generation_config.save_pretrained(folder)
        write_code(Path(folder), unused=_unused_code(self.config))

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, is_main_process, **{**kwargs, "save_original_format": False})
        if is_main_process:
            self.save_definition(save_directory)

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype or self.get_input_embeddings().weight.dtype

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def precision_for(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Autocast, but only around a part that holds fp32 weights: elsewhere it would only add conversions."""
        if self.dtype == torch.float32 or all(weight.dtype != torch.float32 for weight in module.parameters()):
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    @functools.cached_property
    def hint_decoder(self) -> Any:
        if not (hints := self.config.hint_config):
            raise InputError("This model was trained without hints.")
        decoder = HintDecoder if self.config.audio_config.model_type == WHISPER else CtcHints
        return decoder(hints, self.config.audio_config, self.audio_tower.device, self.dtype, **self.hub_access)

    @property
    def keeps_whispers_encoder(self) -> bool:
        """Whether its frames are those that Whisper's decoder was trained on."""
        config, trained = self.config, any(weight.requires_grad for weight in self.audio_tower.parameters())
        brought = config.audio_model_id is None or any(name.startswith("audio_tower") for name in self.brought_names)
        return not (trained or brought or has_lora(config.audio_model_lora_config) or config.audio_latency_block_size)

    @torch.no_grad()
    @without_cudnn_attention()
    def whispers_frames(self, clips: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        """Each clip's chunks, given as the processor's `features`, as Whisper's decoder reads them."""
        encoder = self.audio_tower if self.keeps_whispers_encoder else self.hint_decoder.encoder
        chunks = [chunk.to(encoder.device, self.dtype) for clip in clips for chunk in clip]
        return by_clip(self.config.encoder.encode(encoder, chunks) if chunks else [], map(len, clips))

    def hints(self, clips: list[list[torch.Tensor]], hot_words: Sequence[Sequence[str]] | None = None) -> list[str]:
        """Whisper's transcript of each clip, which is given as the processor's `features`."""
        cues = [Cue(tuple(terms)) for terms in hot_words or [()] * len(clips)]
        return self.hint_decoder.of_clips(self.whispers_frames(clips), cues)

    def encode(self, chunks: list[torch.Tensor]) -> list[torch.Tensor]:
        """(channels, time) per chunk -> (frames, the encoder's width) per chunk."""
        chunks = [chunk.to(self.audio_tower.device, self.dtype) for chunk in chunks]
        with self.precision_for(self.audio_tower), without_cudnn_attention():
            return self.config.encoder.encode(self.audio_tower, chunks, self.config.audio_latency_block_size)

    def project(self, frames: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """(frames, the encoder's width) per chunk -> (tokens, the LLM's width) per chunk."""
        frames = [chunk[: len(chunk) - self.config.silent_frames] for chunk in frames]
        counts = [-(-len(chunk) // self.config.stack_factor) for chunk in frames]
        with self.precision_for(self.multi_modal_projector):
            return self.multi_modal_projector(self.multi_modal_projector.stack(frames), counts).split(counts)

    def embed_heard(self, ids: torch.Tensor, vectors: torch.Tensor | None) -> torch.Tensor:
        """(rows, tokens, width): the text's embeddings, with the next of `vectors` at each AUDIO_ID."""
        table = self.get_input_embeddings()
        ids = ids.to(table.weight.device)
        embeddings = table(text := ids.clamp(min=0)).to(self.dtype)
        if vectors is not None:
            embeddings = embeddings.index_put((ids == AUDIO_ID,), vectors.to(embeddings))
        return with_per_layer_embeddings(self.language_model, embeddings, text)

    def embed(
        self,
        input_ids: torch.Tensor,
        audio_values: torch.Tensor | None = None,
        audio_lens: torch.Tensor | None = None,
        audio_token_start_idx: torch.Tensor | None = None,
        audio_batch_size: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The same for the processor's output, in which each chunk's audio goes over its placeholders."""
        if (placeholder := self.config.audio_token_index or 0) >= self.get_input_embeddings().weight.shape[0]:
            input_ids = input_ids.masked_fill(input_ids == placeholder, 0)
        if audio_values is None or len(audio_values) == 0:
            return self.embed_heard(input_ids, None)
        if audio_lens is None or audio_token_start_idx is None or audio_batch_size is None:
            raise InputError(f"Audio needs all of {', '.join(_AUDIO_INPUTS)}, as the processor returns them.")
        chunks = [chunk[:, :length] for chunk, length in zip(audio_values, audio_lens.tolist(), strict=True)]
        heard, rows = self.project(self.encode(chunks)), torch.repeat_interleave(audio_batch_size.flatten()).tolist()
        input_ids = input_ids.clone()
        for row, start, tokens in zip(rows, audio_token_start_idx.tolist(), heard, strict=True):
            if start + len(tokens) > input_ids.shape[1]:
                raise InputError("input_ids ends inside a clip's placeholders. Shorten the audio, not the tokens.")
            input_ids[row, start : start + len(tokens)] = AUDIO_ID
        return self.embed_heard(input_ids, torch.cat(heard))

    def take_embeddings(self, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
        """`embed`, with the processor's audio inputs taken out of `kwargs`."""
        for derived in ("audio_token_len", "audio_num_chunks"):
            kwargs.pop(derived, None)
        return self.embed(input_ids, **{name: kwargs.pop(name, None) for name in _AUDIO_INPUTS})

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **kwargs: Any) -> Any:
        """Takes the processor's output and any of the LLM's arguments, such as `labels`; returns the LLM's output."""
        return self.forward_from(self.take_embeddings(input_ids, kwargs), attention_mask, **kwargs)

    def forward_from(self, embeddings: torch.Tensor, attention_mask: torch.Tensor | None, **kwargs: Any) -> Any:
        if attention_mask is not None and attention_mask.shape == embeddings.shape[:2]:
            # Left padding must not shift a row's positions.
            kwargs.setdefault("position_ids", (attention_mask.long().cumsum(-1) - 1).clamp(min=0))
        with self.precision_for(self.language_model):
            given = embedding_arguments(self.language_model, embeddings)
            return self.language_model(**given, attention_mask=attention_mask, **kwargs)

    @torch.no_grad()
    def generate(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        """The prompt's ids, then the reply's. Greedy unless the arguments ask for sampling."""
        embeddings = self.take_embeddings(input_ids, kwargs)
        return self.generate_from(input_ids, embeddings, **kwargs)

    def generate_from(self, input_ids: torch.Tensor, embeddings: torch.Tensor, **kwargs: Any) -> Any:
        if not kwargs.keys() & {"max_length", "generation_config"}:
            kwargs.setdefault("max_new_tokens", 256)
        if (size := kwargs.pop("loop_guard_tokens", self.config.loop_guard_tokens)) and self.stop_ids:
            guard = functools.partial(steer_rows, [([LoopGuard(size, self.stop_ids[0])], ())], input_ids.shape[1])
            kwargs["logits_processor"] = [*(kwargs.get("logits_processor") or []), guard]
        llm = self.language_model
        with self.precision_for(llm), rounding_once(llm), without_cudnn_attention():
            given = embedding_arguments(llm, embeddings)
            if given.keys() <= inspect.signature(llm.prepare_inputs_for_generation).parameters.keys():
                return llm.generate(input_ids=input_ids, **given, **kwargs)
            with prompt_swapped_in(llm, embeddings):  # as Gemma 3 above 1B, Gemma 3n and Gemma 4 need
                return llm.generate(input_ids=input_ids, **kwargs)


def _unused_code(config: UltravoxConfig) -> frozenset[str]:
    writer = config.hint_config and ("HintDecoder" if config.audio_config.model_type == WHISPER else "CtcHints")
    for_audio_llms = () if config.audio_llm else ("AUDIO_LLMS", "StockProjector")
    return frozenset({"HintDecoder", "CtcHints", *for_audio_llms} - {writer})


def _is_own(model: UltravoxModel, name: str) -> bool:
    inline = tuple(backbone.attribute for backbone in backbones_of(model.config) if backbone.source is None)
    return name.startswith((PROJECTOR, *inline)) or is_adapter(name) or plain_name(name) in model.brought_names


def _keep_only_own_weights(model: UltravoxModel, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    adapted = tuple(
        backbone.attribute
        for backbone in backbones_of(model.config)
        if has_lora(getattr(model.config, f"{backbone.role}_lora_config"))
    )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    seen = set()
    for key in [key for key in state if key.startswith(prefix)]:
        name, tensor = key.removeprefix(prefix), state.pop(key)
        original = parameters.get(name, tensor)
        if (original.requires_grad or _is_own(model, name)) and id(original) not in seen:
            seen.add(id(original))  # a tied weight is stored once
            state[prefix + (peft_name(name) if name.startswith(adapted) else name)] = tensor


def _accept_checkpoint_names(model: UltravoxModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own_names = {plain_name(name): name for name, _ in model.named_parameters(remove_duplicate=False)}
    for key in [key for key in state if key.startswith(prefix)]:
        name = plain_name(key.removeprefix(prefix))
        model.brought_names.add(name)
        state[prefix + own_names.get(name, name)] = state.pop(key)


def _excuse_backbone_weights(model: UltravoxModel, result: Any) -> None:
    result.missing_keys[:] = [name for name in result.missing_keys if PROJECTOR in name or is_adapter(name)]
