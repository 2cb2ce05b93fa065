"""The one module that FSDP or DDP wraps. Its forward runs encoder, teacher, student and head, and returns the loss."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ultravox.data.tokenization import LOSS, NO_LOSS, TokenSequence
from ultravox.engine.forward.packing import TokenLayout
from ultravox.engine.forward.runner import ModelRunner, trains
from ultravox.engine.kernels.flash_attention import flash
from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.lora_adapters import as_loaded
from ultravox.runtime.phases import phase
from ultravox.training.batching.batches import Collator, Example, MicroBatch
from ultravox.training.objectives.losses import ChunkedHead, Distillation

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, flash]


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

    def token_weights(self, distilled_ends: torch.Tensor) -> torch.Tensor:
        """(tokens, 2): each predicted token's weight in the two parts of the loss."""
        ends = self.end_weight * distilled_ends
        return torch.stack([torch.full_like(ends, self.token_weight), ends], 1)


class TrainingRoot(ModelRunner):
    """`teacher` is another LLM, or a second copy of one whose own weights train. Otherwise the LLM teaches itself.

    With a `teacher_projector`, the teacher hears the audio through it, and reads no transcript.
    """

    def __init__(
        self, model: UltravoxModel, teacher: Any = None, temperature: float = 2.0, packed: bool = True
    ) -> None:
        super().__init__(model, teacher, packed)
        self.distillation = Distillation(self._teacher_head, temperature)
        self.teacher_projector: Any = None
        self.aligner: Any = None
        self.head_trains = trains(model.language_model.get_output_embeddings())
        self._adapters: list[Any] = [
            part for part in model.language_model.modules() if hasattr(part, "_disable_adapters")
        ]
        nn.Module.train(self, False)

    def train(self, mode: bool = True) -> "TrainingRoot":
        """Stays as it is. Nothing here is random, and compiled layers would be compiled again for each mode."""
        return self

    def recompute_layers(self, keep_products: bool = False) -> None:
        """Gradient checkpointing, which transformers does only in training mode."""
        options: dict[str, Any] = {"use_reentrant": False}
        if keep_products:
            options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _PRODUCTS)
        if self.encoder_trains and not any(
            hasattr(part, "gradient_checkpointing") for part in self.model.audio_tower.modules()
        ):
            kind = self.model.config.audio_config.model_type
            raise InputError(f"A '{kind}' cannot train with gradient_checkpointing. Freeze it, or turn that off.")
        for backbone in (self.model.language_model, *([self.model.audio_tower] if self.encoder_trains else [])):
            backbone.train().activation_checkpointing_enable(options)
            backbone.disable_input_require_grads()  # only reentrant checkpointing needs that
            for part in backbone.modules():
                if isinstance(part, nn.BatchNorm1d):
                    part.eval()  # its statistics would tie a clip to its batch
                elif hasattr(part, "prediction_coefs"):
                    part.eval()  # Gemma 3n would clip these weights in place, even if they are frozen or packed

    @contextlib.contextmanager
    def as_teacher(self) -> Iterator[Any]:
        with as_loaded(self._adapters), torch.no_grad():
            yield self.model.language_model if self.teacher is None else self.teacher

    def _teacher_head(self, states: torch.Tensor) -> torch.Tensor:
        with self.as_teacher() as teacher:
            return self.head(teacher)(states)

    def filler(self) -> MicroBatch:
        """For a rank with nothing to do, which must still join every collective. It is given a weight of zero."""
        row = TokenSequence(np.zeros(2, np.int64), np.array([NO_LOSS, LOSS]))
        return Collator(self.packs_tokens, self.packer).micro_batch([Example(row, [])])

    def teach(self, layout: TokenLayout | None) -> torch.Tensor:
        """The teacher's states at each predicting token. With no layout, it reads a dummy."""
        with self.as_teacher() as teacher:
            return self.read(teacher, layout or self.filler().student)

    def _lesson(
        self, batch: MicroBatch, plan: PassPlan, stacked: torch.Tensor
    ) -> tuple[TokenLayout, torch.Tensor | None] | None:
        """What the teacher reads and hears in this pass, if it runs."""
        if batch.teacher is None:
            return (self.filler().student, None) if plan.run_teacher else None
        if self.teacher_projector is None:
            return batch.teacher, None
        with torch.no_grad():
            return batch.student, self.hear(stacked, batch.audio, self.teacher_projector)

    def forward(self, batch: MicroBatch, plan: PassPlan) -> torch.Tensor:
        """The loss in parts, to be added: over all tokens, over distilled ends of turn, and CTC."""
        llm = self.model.language_model
        with phase("encoder"):
            stacked = self.stacked_frames(batch.audio, plan.run_encoder)
        with phase("teacher"):
            lesson = self._lesson(batch, plan, stacked)
            shares_layers = self.is_sharded and self.packs_tokens and self.teacher is None
            if lesson and not shares_layers:
                with self.as_teacher() as teacher:
                    live = self.read(teacher, *lesson)
        with phase("student"):
            heard = self.hear(stacked, batch.audio)
            if lesson and shares_layers:
                states, live = self.read_together(llm, [(batch.student, heard), lesson], self.as_teacher)
            else:
                states = self.read(llm, batch.student, heard)
        taught = [] if batch.cached_teacher is None else [self.place(batch.cached_teacher)]
        if batch.teacher is not None:
            taught.append(live if self.teacher_projector is None else live[batch.cross_entropy_tokens :])
        with phase("loss"):
            head = ChunkedHead(self.head(llm), self.head_trains, self.model.config.vocab_size or 1, self.is_compiled)
            weights = plan.token_weights(self.place(batch.distilled_ends))
            split, losses = batch.cross_entropy_tokens, []
            if split:
                losses.append(head.loss(states[:split], self.place(batch.targets)[:split], weights[:split]))
            if taught:
                losses.append(head.loss(states[split:], torch.cat(taught), weights[split:], self.distillation))
            ctc = self.aligner.loss(heard, self.place(batch.ctc)) if batch.ctc else weights.new_zeros(())
            return torch.cat([torch.stack(losses).sum(0), plan.label_weight * ctc[None]])

    def finish_pass(self) -> None:
        """For a backend that runs nothing until it is told to."""
