"""Prepares rows for the model. This runs in the loader's workers, beside the step."""

import hashlib
import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ultravox.data.augmentation import Augmentation, augment
from ultravox.data.clips import Clip
from ultravox.data.conversations import Conversation, read_conversation
from ultravox.data.data_set import Row, SkippedRow
from ultravox.data.settings import DISTILLATION
from ultravox.data.tokenization import ChatTokenizer, TokenizedChat, TokenSequence
from ultravox.engine.audio_packing import AudioChunk
from ultravox.model.input_errors import InputError
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.model.waveforms import SAMPLE_RATE
from ultravox.training.batching.batches import Collator, Example, RankBatch, WarmBatch
from ultravox.training.cache.store import FrozenCache
from ultravox.training.objectives.alignment import ClipTarget, Vocabulary


@dataclass(frozen=True)
class Variants:
    """`count` fixed augmentations of each clip. With a count of 0, every use of a clip draws its own."""

    count: int = 0
    seed: int = 0

    def of(self, row: Row) -> int:
        return row.pass_number % (self.count or 1)

    def generator(self, clip: Clip, row: Row) -> np.random.Generator:
        sound = int.from_bytes(hashlib.sha256(clip.digest().encode()).digest()[:8])
        return np.random.default_rng([self.seed, 4, sound, self.of(row)])


@dataclass(frozen=True)
class ExampleMaker:
    processor: UltravoxProcessor
    tokenizer: ChatTokenizer
    collator: Collator
    seed: int = 0
    augmentations: list[Augmentation] = field(default_factory=list)
    max_dropped_frames: int = 0
    frame_dropout: float = 0.0
    variants: Variants = Variants()
    text_only_share: float = 0.0
    vocabulary: Vocabulary | None = None
    cache: FrozenCache | None = None

    def after_warm_start(self, keeps_ctc: bool, encoder_trains: bool) -> "ExampleMaker":
        """The encoder is frozen in the warm start, so its frames may have been cached for that alone."""
        cache = replace(self.cache, encoder_identity=None) if self.cache and encoder_trains else self.cache
        return replace(self, cache=cache, vocabulary=self.vocabulary if keeps_ctc else None)

    def text_of(self, row: Row) -> tuple[Conversation, TokenizedChat, TokenSequence | None]:
        """The row's conversation, its tokens, and what the teacher reads if it is distilled. Decodes no audio."""
        conversation = read_conversation(row.record, row.entry)
        chat = self.tokenizer(conversation)
        teacher = chat.with_transcripts() if row.loss_function == DISTILLATION else None
        self.check_length(teacher or chat.sequence)
        return conversation, chat, teacher

    def check_length(self, sequence: TokenSequence) -> None:
        limit = self.processor.config.context_length
        if limit and len(sequence.ids) > limit:
            raise InputError(f"The row is too long: it has {len(sequence.ids)} tokens, and the LLM takes {limit}.")

    def decode(self, clip: Clip, row: Row, rng: np.random.Generator) -> tuple[list[AudioChunk], float]:
        """The chunks for the encoder, and the clip's length in seconds."""
        samples = clip.read(row.max_seconds)
        rng = self.variants.generator(clip, row) if self.variants.count else rng
        return self.collator.packer.chunks(self.processor, augment(samples, self.augmentations, rng)), len(
            samples
        ) / SAMPLE_RATE

    def _chunks(self, clip: Clip, row: Row, rng: np.random.Generator) -> tuple[list[AudioChunk], float]:
        cache = self.cache
        stored = cache.read(cache.clip_key(clip, self.variants.of(row))) if cache and cache.encoder_identity else None
        if stored is not None and (seconds := float(stored.pop("seconds"))) <= row.max_seconds:
            return [AudioChunk(frames=stored[str(index)]) for index in range(len(stored))], seconds
        return self.decode(clip, row, rng)

    def _teacher_states(self, teacher: TokenSequence | None) -> torch.Tensor | None:
        if teacher is None or not (self.cache and self.cache.teacher_identity):
            return None
        return (self.cache.read(self.cache.teacher_key(teacher)) or {}).get("states")

    def example(self, row: Row) -> Example:
        conversation, chat, teacher = self.text_of(row)
        states = self._teacher_states(teacher)
        if (
            conversation.transcripts
            and np.random.default_rng([self.seed, 5, *row.seed]).random() < self.text_only_share
        ):
            self.check_length(read := chat.with_transcripts())
            return Example(read, [], 0.0, teacher, states, chat.reply_was_cut)
        # Two generators, so that a cache hit, which augments nothing, drops the same frames as a miss.
        sound_rng, frame_rng = (np.random.default_rng([self.seed, use, *row.seed]) for use in (2, 3))
        all_chunks, token_counts, total_seconds = [], [], 0.0
        for clip in conversation.clips:
            chunks, seconds = self._chunks(clip, row, sound_rng)
            dropped = min(
                int(frame_rng.integers(self.max_dropped_frames + 1)), self.collator.packer.frames_in(chunks[0]) - 1
            )
            chunks[0] = replace(chunks[0], dropped=dropped)
            if self.frame_dropout:
                chunks = [
                    replace(chunk, dropout=(self.frame_dropout, int(frame_rng.integers(2**62)))) for chunk in chunks
                ]
            token_counts.append(sum(map(self.collator.packer.tokens_in, chunks)))
            all_chunks += chunks
            total_seconds += seconds
        student = chat.with_audio(token_counts)
        self.check_length(student)
        example = Example(student, all_chunks, total_seconds, teacher, states, chat.reply_was_cut)
        return self._with_targets(example, conversation.transcripts, token_counts)

    def _with_targets(self, example: Example, transcripts: list[str] | None, token_counts: list[int]) -> Example:
        if self.vocabulary is None or transcripts is None:
            return example
        clips = zip(itertools.accumulate(token_counts, initial=0), token_counts, transcripts, strict=False)
        targets = [ClipTarget(start, count, self.vocabulary.labels(text)) for start, count, text in clips]
        if not all(target.fits for target in targets):
            return replace(example, has_too_many_tokens=True)
        return replace(example, targets=[target for target in targets if len(target.labels)])

    def batch(self, rows: list[Row]) -> RankBatch:
        return self.collator(*self.examples(rows))

    def warm_batch(self, rows: list[Row]) -> WarmBatch:
        return self.collator.warm_batch(*self.examples(rows))

    def examples(self, rows: list[Row]) -> tuple[list[Example], list[SkippedRow]]:
        """A row that cannot be used leaves a hole, so that every other row keeps its step."""
        examples, skipped = [], []
        for row in rows:
            try:
                examples.append(self.example(row))
            except InputError as error:
                skipped.append(SkippedRow.of(row, error))
        return examples, skipped
