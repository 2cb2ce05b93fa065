"""Prepares rows for the model. This runs in the loader's workers, beside the step."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ultravox.data.augment.augmentation import Augmentation, augment
from ultravox.data.clips import Clip
from ultravox.data.conversations import Conversation, read_conversation
from ultravox.data.data_set import Row, SkippedRow
from ultravox.data.settings import DISTILLATION
from ultravox.data.tokenization import ChatTokenizer, TokenizedChat, TokenSequence
from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.chat.messages import listed_values
from ultravox.model.input_errors import InputError
from ultravox.model.listening.notes import is_muted, note_of, with_typed_as_hints
from ultravox.model.request import check_tokens, clip_ids
from ultravox.training.batching.batches import Collator, Example, RankBatch, WarmBatch
from ultravox.training.batching.drawn_notes import NoteDrawer
from ultravox.training.cache.store import FrozenCache, Tensors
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
class ReadClip:
    chunks: list[AudioChunk]
    hint: str | None
    seconds: float

    def entry(self) -> Tensors:
        """For the cache, once the chunks are frames."""
        entry = {str(index): chunk.frames for index, chunk in enumerate(self.chunks) if chunk.frames is not None}
        entry["seconds"] = torch.tensor(self.seconds, dtype=torch.float64)
        if self.hint is not None:
            entry["hint"] = torch.tensor(list(self.hint.encode()), dtype=torch.uint8)
        return {name: tensor.cpu() for name, tensor in entry.items()}

    @classmethod
    def of_entry(cls, entry: Tensors) -> "ReadClip":
        chunks = [AudioChunk(frames=entry[str(index)]) for index in range(sum(map(str.isdigit, entry)))]
        return cls(chunks, bytes(entry["hint"].tolist()).decode() if "hint" in entry else None, float(entry["seconds"]))


@dataclass(frozen=True)
class Draft:
    """A row whose clips have been read, unless it trains on their transcripts. Its tokens may still wait for hints."""

    row: Row
    conversation: Conversation
    chat: TokenizedChat
    teacher: TokenSequence | None
    teacher_states: torch.Tensor | None
    clips: list[ReadClip] | None


@dataclass(frozen=True)
class Drafts:
    rows: list[Draft]
    skipped: list[SkippedRow]

    @property
    def unhinted(self) -> list[ReadClip]:
        return [clip for row in self.rows for clip in row.clips or [] if clip.hint is None]

    def with_hinted(self, hinted: list[ReadClip]) -> "Drafts":
        """`hinted` takes the place of `unhinted`."""
        pending = iter(hinted)
        clips = (row.clips and [next(pending) if one.hint is None else one for one in row.clips] for row in self.rows)
        return Drafts([replace(row, clips=own) for row, own in zip(self.rows, clips, strict=True)], self.skipped)

    def without_hints(self) -> "Drafts":
        rows = [replace(row, clips=row.clips and [replace(one, hint=None) for one in row.clips]) for row in self.rows]
        return Drafts(rows, self.skipped)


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
    notes: NoteDrawer | None = None

    def laying_out(self, **changes: Any) -> "ExampleMaker":
        return replace(self, collator=replace(self.collator, **changes))

    def after_warm_start(self, keeps_ctc: bool, encoder_trains: bool) -> "ExampleMaker":
        """The encoder is frozen in the warm start, so its frames may have been cached for that alone."""
        cache = replace(self.cache, encoder_identity=None) if self.cache and encoder_trains else self.cache
        return replace(self, cache=cache, vocabulary=self.vocabulary if keeps_ctc else None)

    def text_of(self, row: Row) -> tuple[Conversation, TokenizedChat, TokenSequence | None]:
        """The row's conversation, its tokens, and what the teacher reads if it is distilled. Decodes no audio."""
        conversation = read_conversation(row.record, row.entry)
        turns = with_typed_as_hints(self.processor.config, conversation.turns, listed_values(conversation.tools))
        chat = self.tokenizer(replace(conversation, turns=turns))
        teacher = chat.with_transcripts() if row.loss_function == DISTILLATION else None
        reply = conversation.reply or {}
        if teacher and set(conversation.transcripts or []) == {""} and (reply["content"] or reply.get("tool_calls")):
            raise InputError("The row's 'text' is empty, so distillation's teacher would reply to nothing.")
        self.check_length(teacher or chat.sequence)
        return conversation, chat, teacher

    def check_length(self, sequence: TokenSequence) -> None:
        check_tokens(len(sequence.ids), 0, self.processor.config.context_length)

    def decode(self, clip: Clip, row: Row, rng: np.random.Generator) -> ReadClip:
        samples = clip.read(row.max_seconds)
        rng = self.variants.generator(clip, row) if self.variants.count else rng
        chunks = self.collator.packer.chunks(self.processor, augment(samples, self.augmentations, rng))
        return ReadClip(chunks, None, len(samples) / SAMPLE_RATE)

    def _read(self, clip: Clip, row: Row, rng: np.random.Generator) -> ReadClip:
        cache = self.cache
        stored = cache and cache.encoder_identity and cache.read(cache.clip_key(clip, self.variants.of(row)))
        if stored and (read := ReadClip.of_entry(stored)).seconds <= row.max_seconds:
            return read
        return self.decode(clip, row, rng)

    def _teacher_states(self, teacher: TokenSequence | None) -> torch.Tensor | None:
        if teacher is None or not (self.cache and self.cache.teacher_identity):
            return None
        return (self.cache.read(self.cache.teacher_key(teacher)) or {}).get("states")

    def _generator(self, use: int, row: Row) -> np.random.Generator:
        """One for each use, so that a cache hit, which augments nothing, draws all else as a miss does."""
        return np.random.default_rng([self.seed, use, *row.seed])

    def _draft(self, row: Row) -> Draft:
        conversation, chat, teacher = self.text_of(row)
        clips, rng = None, self._generator(2, row)
        if not (conversation.transcripts and self._generator(5, row).random() < self.text_only_share):
            clips = [self._read(clip, row, rng) for clip in conversation.clips]
        return Draft(row, conversation, chat, teacher, self._teacher_states(teacher), clips)

    def _thinned(self, chunks: list[AudioChunk], rng: np.random.Generator) -> list[AudioChunk]:
        dropped = min(int(rng.integers(self.max_dropped_frames + 1)), self.collator.packer.frames_in(chunks[0]) - 1)
        chunks = [replace(chunks[0], dropped=dropped), *chunks[1:]]
        if not self.frame_dropout:
            return chunks
        return [replace(chunk, dropout=(self.frame_dropout, int(rng.integers(2**62)))) for chunk in chunks]

    def _drawn(self, draft: Draft, clips: list[ReadClip]) -> tuple[list[str | None], list[str] | None]:
        """The hints and the hot words that the LLM reads."""
        hints, terms, said = [clip.hint for clip in clips], draft.conversation.hot_words, draft.conversation.transcripts
        if not self.notes:
            return hints, terms
        rng = self._generator(6, draft.row)
        terms = terms or self.notes.terms(said or [], rng)
        pairs = zip(hints, said or [""] * len(hints), strict=True)
        return [self.notes.hint(hint, rng, has_words=bool(text)) for hint, text in pairs], terms

    def _finish(self, draft: Draft) -> Example:
        chat, taught = draft.chat, (draft.teacher, draft.teacher_states, draft.chat.reply_was_cut)
        turns = sum(turn["role"] == "user" for turn in draft.conversation.turns)
        if draft.clips is None:
            self.check_length(read := chat.with_transcripts())
            return Example(read, [], 0.0, *taught, user_turns=turns)
        rng, config = self._generator(3, draft.row), self.processor.config
        hints, terms = self._drawn(draft, draft.clips)
        clips = [self._thinned(clip.chunks, rng) for clip in draft.clips]
        clips = [[] if is_muted(config, hint) else chunks for chunks, hint in zip(clips, hints, strict=True)]
        token_counts = [sum(map(self.collator.packer.tokens_in, chunks)) for chunks in clips]
        values = listed_values(draft.conversation.tools)
        notes = zip(token_counts, (note_of(config, hint, terms, values) for hint in hints), strict=True)
        student = chat.with_clips([clip_ids(self.processor.chat, AUDIO_ID, *one) for one in notes])
        self.check_length(student)
        seconds = [0.0, *(clip.seconds for clip in draft.clips)]
        example = Example(student, [chunk for chunks in clips for chunk in chunks], sum(seconds), *taught)
        example = replace(example, longest_clip_secs=max(seconds), user_turns=turns)
        return self._with_targets(example, draft.conversation.transcripts, token_counts)

    def example(self, row: Row) -> Example:
        """With only the hints that are cached."""
        return self._finish(self._draft(row))

    def _with_targets(self, example: Example, transcripts: list[str] | None, token_counts: list[int]) -> Example:
        if self.vocabulary is None or transcripts is None:
            return example
        clips = zip(itertools.accumulate(token_counts, initial=0), token_counts, transcripts, strict=False)
        targets = [ClipTarget(start, count, self.vocabulary.labels(text)) for start, count, text in clips]
        if not all(target.fits for target in targets):
            return replace(example, has_too_many_tokens=True)
        # A clip in which nothing is said is all blanks. Muted ones, and tokens outside the vocabulary, teach nothing.
        said = [(target, text) for target, text in zip(targets, transcripts, strict=True) if target.length]
        return replace(example, targets=[target for target, text in said if len(target.labels) or not text])

    def _drafts(self, rows: list[Row]) -> Drafts:
        return Drafts(*_usable(self._draft, rows, rows))

    def _examples(self, drafts: Drafts) -> tuple[list[Example], list[SkippedRow]]:
        examples, skipped = _usable(self._finish, drafts.rows, [draft.row for draft in drafts.rows])
        return examples, drafts.skipped + skipped

    def finished(self, drafts: Drafts) -> RankBatch:
        return self.collator(*self._examples(drafts))

    def batch(self, rows: list[Row]) -> RankBatch | Drafts:
        """Drafts, if a clip's hint has yet to be made."""
        drafts = self._drafts(rows)
        return drafts if self.processor.config.hint_config and drafts.unhinted else self.finished(drafts)

    def warm_batch(self, rows: list[Row]) -> WarmBatch:
        """The LLM does not run, so no hint is read, and no clip is muted."""
        return self.collator.warm_batch(*self._examples(self._drafts(rows).without_hints()))


def _usable(make: Callable[[Any], Any], items: list[Any], rows: list[Row]) -> tuple[list[Any], list[SkippedRow]]:
    """A row that cannot be used leaves a hole, so that every other row keeps its step."""
    made, skipped = [], []
    for item, row in zip(items, rows, strict=True):
        try:
            made.append(make(item))
        except InputError as error:
            skipped.append(SkippedRow.of(row, error))
    return made, skipped
