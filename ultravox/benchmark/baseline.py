"""The step that a competent user would write with stock transformers.

Rows are padded to the longest, logits are made at every position, and the encoder and the teacher run at each step.
It shares the model, its dtypes and the fused optimizer with the fast path, so only the method differs.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from ultravox.benchmark.timeline import Timeline
from ultravox.data.tokenization import AUDIO_ID, END_OF_TURN, TokenSequence
from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.llm_inputs import embedding_arguments, with_per_layer_embeddings
from ultravox.model.weights.layer_lists import repeated_layers
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import Example
from ultravox.training.objectives.root import TrainingRoot


def _divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    wanted = (teacher.float() / temperature).softmax(-1)
    return F.kl_div((student.float() / temperature).log_softmax(-1), wanted, reduction="none").sum(-1)


def _perturbed(frames: torch.Tensor, chunk: AudioChunk) -> torch.Tensor:
    frames = frames[chunk.dropped :]
    return frames * torch.from_numpy(chunk.kept(*frames.shape)).to(frames.device) if chunk.dropout else frames


class BaselineRoot(TrainingRoot):
    def __init__(self, model: UltravoxModel, teacher: Any = None, temperature: float = 2.0) -> None:
        super().__init__(model, teacher, temperature, packed=False)
        self.divergence = _divergence

    def compile_layers(self) -> None:
        """The best that stock torch.compile does: each layer and the loss once, for any shape."""
        for backbone in (*self.llms, self.model.audio_tower):
            for layer in repeated_layers(backbone):
                layer.compile(dynamic=True)
        self.divergence = torch.compile(_divergence, dynamic=True)

    def _reply_logits(self, llm: Any, rows: list[TokenSequence], heard: torch.Tensor | None = None) -> torch.Tensor:
        ids = self.place(pad_sequence([torch.from_numpy(row.ids) for row in rows], batch_first=True))
        marks = self.place(pad_sequence([torch.from_numpy(row.marks) for row in rows], batch_first=True))
        mask = self.place(pad_sequence([torch.ones(len(row.ids), dtype=torch.long) for row in rows], batch_first=True))
        with self.model.precision_for(llm):
            embeddings = llm.get_input_embeddings()(ids.clamp(min=0))
            if heard is not None:
                embeddings = embeddings.masked_scatter((ids == AUDIO_ID)[..., None], heard.to(embeddings.dtype))
            given = embedding_arguments(llm, with_per_layer_embeddings(llm, embeddings, ids.clamp(min=0)))
            logits = llm(**given, attention_mask=mask, use_cache=False).logits
        return logits[F.pad(marks[:, 1:], (0, 1)) > 0]

    def forward(self, examples: list[Example], eot_weight: float) -> torch.Tensor:  # type: ignore[override]
        model, chunks = self.model, [chunk for example in examples for chunk in example.chunks]
        features = [self.place(chunk.features).to(model.dtype) for chunk in chunks if chunk.features is not None]
        with torch.set_grad_enabled(self.encoder_trains), model.precision_for(model.audio_tower):
            encoded = model.config.encoder.encode(model.audio_tower, features, model.config.audio_latency_block_size)
        frames = [_perturbed(one, chunk) for one, chunk in zip(encoded, chunks, strict=True)]
        with model.precision_for(model.multi_modal_projector):
            counts = [-(-len(chunk) // model.config.stack_factor) for chunk in frames]
            heard = model.multi_modal_projector(model.multi_modal_projector.stack(frames), counts)
        rows = [example.student for example in examples]
        student = self._reply_logits(model.language_model, rows, heard)
        if not (read := [example.teacher for example in examples if example.teacher is not None]):
            targets = torch.cat([torch.from_numpy(row.ids[row.targets]) for row in rows])
            return F.cross_entropy(student.float(), self.place(targets))
        with self.as_teacher() as llm:
            teacher = self._reply_logits(llm, read)
        losses = self.divergence(student, teacher, self.distillation.temperature)
        ends = self.place(torch.cat([torch.from_numpy(row.marks[row.targets] == END_OF_TURN) for row in rows]))
        return losses.mean() + eot_weight * (losses * ends).sum() / ends.sum().clamp(min=1)


def time_baseline(
    root: Any, batches: Iterable[list[Example]], ranks: Ranks, lr: float, eot_weight: float = 1.0
) -> Timeline:
    """Only the model's step is timed, so reading audio costs the baseline nothing."""
    weights = [weight for weight in root.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=0.0, fused=True)
    timeline = Timeline()
    for examples in batches:
        timeline.skip_to_now()
        # The mean over all ranks' tokens, as the stock Trainer takes it.
        tokens = sum(len(example.student.targets) for example in examples)
        loss = root(examples, eot_weight) * (tokens * ranks.size / sum(ranks.gather(tokens)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        shares = ranks.gather((len(examples), sum(example.audio_seconds for example in examples), loss.item()))
        rows, audio_seconds, losses = map(sum, zip(*shares, strict=True))
        timeline.add(rows, audio_seconds, losses / ranks.size)
    return timeline
