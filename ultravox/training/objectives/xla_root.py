"""The training root for XLA, which compiles a graph for each shape. Every tensor's shape is therefore a bucket."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.engine.forward.llm_families import decoder_of
from ultravox.engine.forward.runner import Head
from ultravox.model.input_errors import require
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.encoders import encode_padded_whisper
from ultravox.training.batching.batches import MicroBatch
from ultravox.training.objectives.losses import ChunkedHead
from ultravox.training.objectives.root import PassPlan, TrainingRoot

_SHORTEST_ROW, _SHORTEST_CHUNK = 64, 256


def _bucket(length: int, smallest: int) -> int:
    return max(smallest, 1 << (length - 1).bit_length())


@dataclass(frozen=True)
class _Grid:
    rows: int
    width: int

    def padded(self, ids: torch.Tensor) -> torch.Tensor:
        return F.pad(ids, (0, self.width - ids.shape[1], 0, self.rows - ids.shape[0]))

    def places(self, flat: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Indices into the flattened `ids`, as indices into the flattened grid."""
        return flat // ids.shape[1] * self.width + flat % ids.shape[1]

    def scattered(self, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        grid = values.new_zeros(self.rows * self.width, *values.shape[1:])
        return grid.index_copy(0, places, values).unflatten(0, (self.rows, self.width))


class XlaRoot(TrainingRoot):
    """`place_rows` moves a host tensor to the devices, split by its first axis. `rows` is the rows of every pass."""

    place_rows: Any
    rows: int

    def __init__(self, model: UltravoxModel, teacher: Any = None, temperature: float = 2.0) -> None:
        super().__init__(model, teacher, temperature, packed=False)

    def head(self, llm: Any) -> Head:
        return self.logits_of(llm)

    def _hear_padded(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """(chunks x tokens, width) with padding, and the index in it of each real token."""
        config, tower, stack = self.model.config, self.model.audio_tower, self.model.config.stack_factor
        chunks: Any = batch.audio.live or []
        features = [chunk.features for chunk in chunks]
        count = _bucket(-(-len(features) // self.rows), 1) * self.rows
        longest = max((chunk.shape[1] for chunk in features), default=1)
        time = min(_bucket(longest, _SHORTEST_CHUNK), 2 * config.audio_config.max_source_positions)
        tokens = -(-(time // 2) // stack)
        mels, lengths = torch.zeros(count, config.audio_config.num_mel_bins, time), torch.full((count,), 2)
        dropped, kept, real = torch.zeros(count, 1, dtype=torch.long), torch.zeros(count, 1, dtype=torch.long), []
        for index, (chunk, values) in enumerate(zip(chunks, features, strict=True)):
            mels[index, :, : values.shape[1]], lengths[index], dropped[index] = values, values.shape[1], chunk.dropped
            kept[index] = config.encoder.frame_count(values.shape[1]) - chunk.dropped
            real += [index * tokens + token for token in range(-(-int(kept[index]) // stack))]
        steps = torch.arange(tokens * stack)
        source, present = self.place_rows((steps + dropped).clamp(max=time // 2 - 1)), self.place_rows(steps < kept)
        with torch.set_grad_enabled(self.encoder_trains and torch.is_grad_enabled()), self.model.precision_for(tower):
            inputs = self.place_rows(mels.to(self.model.dtype)), self.place_rows(lengths)
            frames = encode_padded_whisper(tower, *inputs, config.audio_latency_block_size).to(self.model.dtype)
        frames = frames.gather(1, source[..., None].expand(-1, -1, frames.shape[2])) * present[..., None]
        with self.model.precision_for(self.model.multi_modal_projector):
            heard = self.model.multi_modal_projector(frames.reshape(count, tokens, -1))
        return heard.flatten(0, 1).to(self.model.dtype), torch.from_numpy(np.array(real, np.int64))

    def _states(self, llm: Any, embeddings: torch.Tensor) -> torch.Tensor:
        # With a mask, transformers does not look at the values of the positions, which would stall the device.
        steps = torch.arange(embeddings.shape[1])
        future = (steps > steps[:, None])[None, None]
        masks = {"full_attention": future}
        for window in filter(None, self.windows(llm)):
            masks["sliding_attention"] = future | (steps <= steps[:, None] - window)
        lowest = torch.finfo(embeddings.dtype).min
        additive = {kind: self.place(mask.to(embeddings.dtype) * lowest) for kind, mask in masks.items()}
        by_layer = getattr(decoder_of(llm).config, "layer_types", None) and len(additive) > 1
        mask = additive if by_layer else list(additive.values())[-1]
        with self.model.precision_for(llm):
            outputs = decoder_of(llm)(inputs_embeds=embeddings, attention_mask=mask, use_cache=False)
        return outputs.last_hidden_state.to(self.model.dtype)

    def forward(self, batch: MicroBatch, plan: PassPlan) -> torch.Tensor:
        student, teacher, llm = batch.student, batch.teacher, self.model.language_model
        longest = max(layout.ids.shape[1] for layout in (student, teacher) if layout is not None)
        grid = _Grid(_bucket(-(-len(student.ids) // self.rows), 1) * self.rows, _bucket(longest, _SHORTEST_ROW))
        heard, real = self._hear_padded(batch)
        audio_at, predict_at = grid.places(student.audio_at, student.ids), grid.places(student.predict_at, student.ids)
        is_audio = self.place_rows(grid.scattered(audio_at, torch.ones(len(real), dtype=torch.bool)))
        text = llm.get_input_embeddings()(self.place_rows(grid.padded(student.ids))).to(self.model.dtype)
        audio = F.embedding(self.place_rows(grid.scattered(audio_at, real)), heard)
        # Tokens first, so that the loss's chunks cut across the rows that the devices share out.
        states = self._states(llm, torch.where(is_audio[..., None], audio, text)).transpose(0, 1)

        def columns(places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            return self.place_rows(grid.scattered(places, values)).transpose(0, 1)

        head = ChunkedHead(self.head(llm), self.head_trains, grid.rows * int(self.model.config.vocab_size or 1))
        weights, split, losses = plan.token_weights(batch.distilled_ends), batch.cross_entropy_tokens, []
        if split:
            targets = columns(predict_at, batch.targets)
            losses.append(head.loss(states, targets, columns(predict_at[:split], weights[:split])))
        if teacher is not None:
            with self.as_teacher() as reader:
                embeddings = reader.get_input_embeddings()(self.place_rows(grid.padded(teacher.ids)))
                taught = self._states(reader, embeddings.to(self.model.dtype)).flatten(0, 1)
                taught = F.embedding(columns(predict_at[split:], grid.places(teacher.predict_at, teacher.ids)), taught)
            losses.append(head.loss(states, taught, columns(predict_at[split:], weights[split:]), self.distillation))
        return F.pad(torch.stack(losses).sum(0), (0, 1))

    def finish_pass(self) -> None:
        require("torch_xla", "backend xla").sync()
