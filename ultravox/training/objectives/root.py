"""The one module that FSDP or DDP wraps. Its forward runs encoder, teacher, student and head, and returns the loss."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from ultravox.engine.attention import PACKED_ATTENTION, CausalLayout
from ultravox.engine.cpu_shapes import in_few_shapes
from ultravox.engine.llm_families import Family, all_packed, packed_family
from ultravox.engine.packed_encoder import encode_packed_whisper
from ultravox.engine.packing import TokenLayout
from ultravox.model.audio_encoders import W2V_BERT, WHISPER, encode_chunks
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.runtime.phases import phase
from ultravox.training.batching.batches import AudioChunk, Collator, MicroBatch
from ultravox.training.objectives.losses import ChunkedHead, Head, cross_entropy, distillation

Result = TypeVar("Result")


@dataclass(frozen=True)
class PassPlan:
    """What the ranks agreed for one pass.

    A token's loss counts `token_weight`, and a distilled end of turn `end_weight` more. A CTC label counts
    `label_weight`. Under FSDP a rank runs the encoder or the teacher whenever any rank does, on a dummy if need be.
    """

    token_weight: float
    end_weight: float = 0.0
    run_encoder: bool = False
    run_teacher: bool = False
    label_weight: float = 0.0


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


class TrainingRoot(nn.Module):
    """`teacher` is another LLM, or a second copy of one whose own weights train. Otherwise the LLM teaches itself.

    With a `teacher_projector`, the teacher hears the audio through it, and reads no transcript.
    """

    def __init__(
        self, model: UltravoxModel, teacher: Any = None, temperature: float = 2.0, packed: bool = True
    ) -> None:
        super().__init__()
        self.model, self.teacher, self.temperature = model, teacher, temperature
        self.teacher_projector: Any = None
        self.aligner: Any = None
        can_pack = packed and all_packed(model.language_model.config, teacher and teacher.config)
        self.family = packed_family(model.language_model.config) if can_pack else None
        self.packs_audio = packed and model.config.audio_config.model_type == WHISPER
        self.encoder_trains = _trains(model.audio_tower)
        self._head_trains = _trains(model.language_model.get_output_embeddings())
        self._adapters: list[Any] = [
            part for part in model.language_model.modules() if hasattr(part, "_disable_adapters")
        ]
        decoders = [self._decoder(llm) for llm in (model.language_model, teacher) if llm is not None and self.family]
        packed_parts = [*decoders, *([model.audio_tower] if self.packs_audio else [])]
        self._stock_attention = [(part, part.config._attn_implementation) for part in packed_parts]
        for part in packed_parts:
            part.set_attn_implementation(PACKED_ATTENTION)

    @staticmethod
    def _decoder(llm: Any) -> Any:
        return getattr(llm.base_model, "language_model", llm.base_model)

    def _family_of(self, llm: Any) -> Family:
        family = packed_family(llm.config) if llm is self.teacher else self.family
        assert family is not None
        return family

    def train(self, mode: bool = True) -> "TrainingRoot":
        if mode != self.training or self.model.training != mode:
            super().train(mode)
            for part in self.modules():
                if isinstance(part, nn.BatchNorm1d):
                    part.eval()  # its statistics would tie a clip to its batch
        return self

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.model.device, non_blocking=True)

    @contextlib.contextmanager
    def _as_teacher(self) -> Iterator[Any]:
        # peft's own switch also flips requires_grad, which FSDP reads once.
        for adapter in self._adapters:
            adapter._disable_adapters = True
        try:
            with torch.no_grad():
                yield self.model.language_model if self.teacher is None else self.teacher
        finally:
            for adapter in self._adapters:
                adapter._disable_adapters = False

    def encode(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """(channels, time) per chunk -> (frames, width) per chunk. With no chunks, a silent dummy is encoded."""
        tower, config = self.model.audio_tower, self.model.config
        chunks = [self._place(chunk).to(self.model.dtype) for chunk in features or [silent_features(tower.config)]]
        encode = encode_packed_whisper if self.packs_audio else encode_chunks
        with torch.set_grad_enabled(self.encoder_trains and torch.is_grad_enabled()), self.model.precision_for(tower):
            return [frames.to(self.model.dtype) for frames in encode(tower, chunks, config.audio_latency_block_size)]

    def frames(self, chunks: list[AudioChunk], run_encoder: bool) -> tuple[list[torch.Tensor], torch.Tensor | int]:
        """Each chunk's frames, and a zero that keeps a trained encoder in the graph even if it ran on a dummy."""
        features = [chunk.features for chunk in chunks if chunk.features is not None]
        encoded = (
            self.encode(features)
            if features or run_encoder or (self.encoder_trains and torch.is_grad_enabled())
            else []
        )
        live = iter(encoded)
        frames = [chunk.perturb(next(live) if chunk.frames is None else self._place(chunk.frames)) for chunk in chunks]
        return frames, encoded[0][0, 0] * 0 if encoded else 0

    def hear(
        self, frames: list[torch.Tensor], tether: torch.Tensor | int, projector: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The frames' tokens, and a zero that keeps every trained audio weight in the graph on every rank."""
        silence = torch.zeros(1, self.model.config.audio_config.hidden_size, dtype=self.model.dtype)
        projector = projector or self.model.multi_modal_projector
        stacked = projector.stack(frames or [self._place(silence)])
        with self.model.precision_for(projector):
            heard = projector(in_few_shapes(stacked))[: len(stacked)].to(self.model.dtype)
        return heard if frames else heard[:0], heard[0, 0] * 0 + tether

    def causal_layout(self, llm: Any, layout: TokenLayout) -> CausalLayout:
        return CausalLayout(
            layout.segments or [], self._family_of(llm).windows(self._decoder(llm).config), self.model.device
        )

    def run_packed(self, llm: Any, embeddings: torch.Tensor, positions: torch.Tensor, attention: Any) -> torch.Tensor:
        """(1, tokens, width) -> the final hidden states, (tokens, width)."""
        inputs = {"inputs_embeds": embeddings, "position_ids": positions, "packed_layout": attention}
        return self._decoder(llm)(**inputs, use_cache=False).last_hidden_state[0].to(self.model.dtype)

    def read(
        self,
        llm: Any,
        layout: TokenLayout,
        audio: tuple[torch.Tensor, torch.Tensor] | None = None,
        attention: Any = None,
    ) -> torch.Tensor:
        """What `head` takes at each predicting token: final hidden states, or logits on the plain path."""
        ids, predict_at = self._place(layout.ids), self._place(layout.predict_at)
        with self.model.precision_for(llm):
            embeddings = llm.get_input_embeddings()(ids).to(self.model.dtype).flatten(0, 1)
            if audio is not None:
                embeddings = embeddings.index_copy(0, self._place(layout.audio_at), audio[0]) + audio[1]
            embeddings = embeddings.view(*ids.shape, -1)
            if self.family is None:
                return llm(inputs_embeds=embeddings, use_cache=False).logits.flatten(0, 1)[predict_at]
            attention = attention or self.causal_layout(llm, layout)
            return self.run_packed(llm, embeddings, self._place(layout.positions), attention).index_select(
                0, predict_at
            )

    def head(self, llm: Any) -> Head:
        def logits(states: torch.Tensor) -> torch.Tensor:
            if self.family is None:
                return states
            with self.model.precision_for(llm.get_output_embeddings()):
                return self._family_of(llm).finish_logits(
                    llm.get_output_embeddings()(in_few_shapes(states, step=16))[: len(states)],
                    self._decoder(llm).config,
                )

        return logits

    def _teacher_head(self, states: torch.Tensor) -> torch.Tensor:
        with self._as_teacher() as teacher:
            return self.head(teacher)(states)

    def teach(self, layout: TokenLayout | None) -> torch.Tensor:
        """The teacher's states at each predicting token. With no layout, it reads a dummy."""
        with self._as_teacher() as teacher:
            return self.read(teacher, layout or Collator(self.family is not None).filler().student)

    @staticmethod
    def _token_weights(batch: MicroBatch, plan: PassPlan) -> torch.Tensor:
        """(tokens, 2): each predicted token's weight in the two parts of the loss."""
        ends = plan.end_weight * batch.ends_reply
        ends[: batch.cross_entropy_tokens] = 0
        return torch.stack([torch.full_like(ends, plan.token_weight), ends], 1)

    def forward(self, batch: MicroBatch, plan: PassPlan) -> torch.Tensor:
        """The loss in parts, to be added: over all tokens, over distilled ends of turn, and CTC."""
        llm = self.model.language_model
        with phase("encoder"):
            frames = self.frames(batch.chunks, plan.run_encoder)
        with phase("teacher"):
            taught = [self._place(states) for states in batch.cached_teacher]
            if batch.teacher is not None and self.teacher_projector is not None:
                with self._as_teacher() as teacher:
                    states = self.read(teacher, batch.student, self.hear(*frames, self.teacher_projector))
                taught.append(states[batch.cross_entropy_tokens :])
            elif batch.teacher is not None:
                taught.append(self.teach(batch.teacher))
            elif plan.run_teacher:
                self.teach(None)
        with phase("student"):
            heard = self.hear(*frames)
            states = self.read(llm, batch.student, heard)
        with phase("loss"):
            head = ChunkedHead(self.head(llm), self._head_trains, int(self.model.config.vocab_size or 1))
            weights, split, losses = self._place(self._token_weights(batch, plan)), batch.cross_entropy_tokens, []
            if split:
                losses.append(head.loss(states[:split], weights[:split], cross_entropy(self._place(batch.targets))))
            if taught:
                divergence = distillation(torch.cat(taught), self._teacher_head, self.temperature)
                losses.append(head.loss(states[split:], weights[split:], divergence))
            ctc = self.aligner.loss(heard[0], batch.clip_targets) if batch.clip_targets else weights.new_zeros(())
            return torch.cat([torch.stack(losses).sum(0), plan.label_weight * ctc[None]])

    def finish_pass(self) -> None:
        """For a backend that runs nothing until it is told to."""

    def gathered(self, work: Callable[[], Result]) -> Result:
        """For any use of the model outside `forward`: FSDP gathers the root's weights around this method."""
        return work()

    @contextlib.contextmanager
    def stock_attention(self) -> Iterator[None]:
        for part, implementation in self._stock_attention:
            part.set_attn_implementation(implementation)
        try:
            yield
        finally:
            for part, _ in self._stock_attention:
                part.set_attn_implementation(PACKED_ATTENTION)


def silent_features(audio_config: Any) -> torch.Tensor:
    if audio_config.model_type == WHISPER:
        return torch.zeros(audio_config.num_mel_bins, 2)
    if audio_config.model_type == W2V_BERT:
        return torch.zeros(audio_config.feature_projection_input_dim, 2)
    return torch.zeros(1, 1600)
