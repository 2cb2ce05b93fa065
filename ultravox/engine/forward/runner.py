"""Runs a model's parts on packed inputs. Training and generation both go through this module."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ultravox.engine.forward.attention import PACKED_ATTENTION, KeepingAttention, Reach, attention_for
from ultravox.engine.forward.audio_packing import AudioChunk, AudioLayout, AudioPacker, PackedClips
from ultravox.engine.forward.llm_families import all_packed, decoder_of, packed_family
from ultravox.engine.forward.packed_decoder import PackedDecoder, PackedPass
from ultravox.engine.forward.packed_encoder import encode_packed_whisper, makes_mels
from ultravox.engine.forward.packing import TokenLayout, pack, to_continue
from ultravox.engine.forward.segments import opening_keys
from ultravox.engine.kernels.compiling import compile_layer
from ultravox.engine.kernels.fixed_shapes import has_fixed_shapes
from ultravox.engine.kernels.frozen_products import leave_the_file
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.model.network.llm_inputs import embedding_arguments, with_per_layer_embeddings
from ultravox.model.weights.lora_adapters import has_lora
from ultravox.runtime.hardware import on_device

Value = TypeVar("Value")
Head = Callable[[torch.Tensor], torch.Tensor]


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def is_fixed(model: UltravoxModel) -> bool:
    """Whether its LLM stays as it was loaded."""
    return not trains(model.language_model) and not has_lora(model.config.text_model_lora_config)


def audio_packer(config: UltravoxConfig, device: torch.device, packed: bool = True) -> AudioPacker:
    packs = packed and config.encoder.can_pack
    fixed = packed and has_fixed_shapes(device, config.dtype)
    leaves_mels = (
        packs and config.audio_config.model_type == WHISPER and makes_mels(device, config.audio_config.num_mel_bins)
    )
    return AudioPacker(config.encoder, config.stack_factor, packs, fixed, leaves_mels, config.silent_frames)


class ModelRunner(nn.Module):
    """`teacher` is a second LLM that reads the same layouts. Without `packed`, all parts run their stock forward."""

    def __init__(self, model: UltravoxModel, teacher: Any = None, packed: bool = True) -> None:
        super().__init__()
        self.model, self.teacher = model, teacher
        self.packs_tokens = packed and all_packed(*(llm.config for llm in self.llms))
        self.packer = audio_packer(model.config, model.device, packed)
        self.encoder_trains = trains(model.audio_tower)
        self.is_compiled = False
        self.sharded_layers: list[nn.Module] = []
        self._holds_float32: dict[Any, bool] = {}
        self._openings: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._decoders = {llm: PackedDecoder(decoder_of(llm)) for llm in self.llms if self.packs_tokens}
        if self.packer.packs:
            model.audio_tower.set_attn_implementation(PACKED_ATTENTION)

    @property
    def llms(self) -> list[Any]:
        return [llm for llm in (self.model.language_model, self.teacher) if llm is not None]

    @property
    def is_sharded(self) -> bool:
        return hasattr(self, "reshard")

    def stock_attention(self, llm: Any) -> contextlib.AbstractContextManager[None]:
        """Inside this, `run_plain` and the LLM's own forward work, though tokens are otherwise packed."""
        return self._decoders[llm].stock_attention() if self.packs_tokens else contextlib.nullcontext()

    def stop_packing_tokens(self) -> None:
        for decoder in self._decoders.values():
            decoder.remove()
        self.packs_tokens, self._decoders = False, {}

    def compile_layers(self) -> None:
        for llm, decoder in self._decoders.items():
            family: Any = packed_family(decoder.config)
            if not family.shares_keys:
                decoder.compile_layers(joined=not self.is_sharded)  # FSDP gathers each weight into memory of its own
            if not self.is_sharded:
                leave_the_file(llm)
        for layer in self.model.audio_tower.layers if self.packer.packs else []:
            compile_layer(layer, joined=False)  # its products are large already, and add their biases for free
        self.is_compiled = True

    def place(self, value: Value) -> Value:
        return on_device(value, self.model.device)

    def encode(self, clips: PackedClips | list[AudioChunk] | None) -> torch.Tensor:
        """(frames, width): each chunk's frames in turn. With no clips, a silent dummy is encoded."""
        tower, dtype, block = self.model.audio_tower, self.model.dtype, self.model.config.audio_latency_block_size
        clips = clips or self.packer.for_encoder([self.packer.silence()])
        with torch.set_grad_enabled(self.encoder_trains and torch.is_grad_enabled()), self.model.precision_for(tower):
            if isinstance(clips, PackedClips):
                return encode_packed_whisper(tower, self.place(clips), block, dtype).to(dtype)
            features: list[Any] = [self.place(chunk.features) for chunk in clips]
            return torch.cat(self.packer.encoder.encode(tower, [one.to(dtype) for one in features], block)).to(dtype)

    def stacked_frames(self, audio: AudioLayout, run_encoder: bool = False) -> torch.Tensor:
        """(tokens, width x stack_factor), and then any that only fill up a shape. A trained encoder always runs."""
        width = self.packer.encoder.width
        parts = [] if audio.cached is None else [self.place(audio.cached)]
        if audio.live or run_encoder or (self.encoder_trains and torch.is_grad_enabled()):
            parts.append(self.encode(audio.live))
        zeros = torch.zeros(1, width, dtype=self.model.dtype, device=self.model.device)
        frames = torch.cat([*parts, zeros])
        frames = frames.index_select(0, self.place(audio.stacking) % len(frames))
        frames = frames if audio.kept is None else frames * self.place(audio.kept)
        return frames.view(-1, width * self.packer.stack_factor)

    def hear(self, stacked: torch.Tensor, audio: AudioLayout, projector: Any = None) -> torch.Tensor:
        """Even with no tokens, the result keeps every trained audio weight in the graph."""
        projector = projector or self.model.multi_modal_projector
        with self.model.precision_for(projector):
            return projector(stacked, audio.counts)[: audio.tokens].to(self.model.dtype)

    def embed(
        self, llm: Any, ids: torch.Tensor, heard: torch.Tensor | None = None, audio_at: Any = None
    ) -> torch.Tensor:
        with self.model.precision_for(table := llm.get_input_embeddings()):
            embeddings = table(ids.flatten()).to(self.model.dtype)
        embeddings = embeddings if heard is None else embeddings.index_copy(0, audio_at, heard)
        return with_per_layer_embeddings(llm, embeddings.view(*ids.shape, -1), ids)

    def attentions(self, llm: Any, layout: Any) -> list[Any]:
        """What each layer attends with. `layout` is a packed one on the device."""
        kinds = list(zip(self.windows(llm), self.key_shapes(llm), strict=True))
        made = {
            (window, shape): attention_for(layout.segments, Reach(True, window), config, self.model.dtype)
            for (window, shape), config in dict(zip(kinds, self._decoders[llm].layer_configs, strict=True)).items()
        }
        if not layout.opening:
            return [made[kind] for kind in kinds]
        layers = zip(kinds, self._openings[layout.opening], strict=True)
        return [dataclasses.replace(made[kind], opening=kept) for kind, kept in layers]

    @property
    def keeps_openings(self) -> bool:
        """Whether an opening's keys and values are the same in every pass, for the student and the teacher alike."""
        return self.packs_tokens and self.teacher is None and is_fixed(self.model)

    @torch.no_grad()
    def keep_opening(self, ids: tuple[int, ...]) -> None:
        """Reads each layer's keys and values, alone, so that a resumed run has the same bits. All ranks call this."""
        llm, tokens, options = (
            self.model.language_model,
            len(ids),
            {"device": self.model.device, "dtype": self.model.dtype},
        )
        layout = self.place(pack([to_continue(np.array(ids))], [()]))
        kept = [torch.zeros(2, opening_keys(tokens), *shape, **options) for shape in self.key_shapes(llm)]
        pairs = zip(self.attentions(llm, layout), kept, strict=True)
        attentions = [KeepingAttention(inner, own[:, :tokens]) for inner, own in pairs]
        with torch.compiler.set_stance("force_eager"):
            self.gathered(lambda: self.read(llm, layout, None, attentions))
        self._openings[ids] = kept

    def key_shapes(self, llm: Any) -> list[tuple[int, int]]:
        """Each layer's number of key heads, and their width."""
        return self._decoders[llm].key_shapes

    def windows(self, llm: Any) -> list[int | None]:
        family: Any = packed_family(llm.config)
        return family.windows(decoder_of(llm).config)

    def run_packed(
        self, llm: Any, embeddings: torch.Tensor, positions: torch.Tensor, attentions: list[Any], wanted: Any = None
    ) -> torch.Tensor:
        with self._precision(llm):
            inputs = embedding_arguments(llm, embeddings)
            return self._decoders[llm](PackedPass(inputs, positions, attentions, wanted)).to(self.model.dtype)

    def run_plain(self, llm: Any, embeddings: torch.Tensor) -> torch.Tensor:
        """The logits of rows that are padded on the right."""
        with self._precision(llm):
            return llm(**embedding_arguments(llm, embeddings), use_cache=False).logits

    def _precision(self, llm: Any) -> contextlib.AbstractContextManager[Any]:
        # Asking the model each time would walk all its weights.
        if llm not in self._holds_float32:
            self._holds_float32[llm] = isinstance(self.model.precision_for(llm), torch.autocast)
        return self.model.precision_for(llm) if self._holds_float32[llm] else contextlib.nullcontext()

    def read(
        self, llm: Any, layout: TokenLayout, heard: torch.Tensor | None = None, attentions: list[Any] | None = None
    ) -> torch.Tensor:
        """What `head` takes at each predicting token: final hidden states, or logits on the plain path."""
        layout = self.place(layout)
        embeddings = self.embed(llm, layout.ids, heard, layout.audio_at)
        if not self.packs_tokens:
            return self.run_plain(llm, embeddings).flatten(0, 1)[layout.predict_at]
        attentions = attentions or self.attentions(llm, layout)
        states = self.run_packed(llm, embeddings, layout.positions, attentions, layout.wanted)
        return states.index_select(0, layout.predict_at)

    def read_together(
        self,
        llm: Any,
        readings: list[tuple[TokenLayout, torch.Tensor | None]],
        as_second: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> list[torch.Tensor]:
        """`read` for two packed layouts with their audio, the second inside `as_second`, in one way through the LLM."""
        layouts, passes = [self.place(layout) for layout, _ in readings], list[PackedPass]()
        with self._precision(llm):
            for layout, (_, heard) in zip(layouts, readings, strict=True):
                with as_second() if passes else contextlib.nullcontext():
                    inputs = embedding_arguments(llm, self.embed(llm, layout.ids, heard, layout.audio_at))
                    passes.append(PackedPass(inputs, layout.positions, self.attentions(llm, layout), layout.wanted))
            states = self._decoders[llm].together(passes[0], passes[1], as_second)
        return [
            own.to(self.model.dtype).index_select(0, one.predict_at) for own, one in zip(states, layouts, strict=True)
        ]

    def head(self, llm: Any) -> Head:
        if not self.packs_tokens:
            return lambda logits: logits
        return self.logits_of(llm)

    def logits_of(self, llm: Any) -> Head:
        family: Any = packed_family(llm.config)
        output, config = llm.get_output_embeddings(), decoder_of(llm).config

        def logits(states: torch.Tensor) -> torch.Tensor:
            with self.model.precision_for(output):
                return family.finish_logits(output(states), config)

        return logits

    def gathered(self, work: Callable[[], Value]) -> Value:
        """For any use of the model outside `forward`: FSDP gathers the root's weights around this method."""
        return work()
