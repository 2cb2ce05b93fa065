"""What one rank computes in one step, and how examples are grouped into it."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ultravox.data.tokenization import AUDIO_ID, END_OF_TURN, TokenSequence
from ultravox.engine.forward.audio_packing import AudioChunk, AudioLayout, AudioPacker, PackedClips
from ultravox.engine.forward.packing import TokenLayout, pack, pad, shared_prefixes
from ultravox.training.objectives.alignment import ClipTarget, CtcTargets


@dataclass(frozen=True)
class Example:
    """One row, ready for the model. A distilled one has `teacher`, and `teacher_states` too if they were cached."""

    student: TokenSequence
    chunks: list[AudioChunk]
    audio_seconds: float = 0.0
    teacher: TokenSequence | None = None
    teacher_states: torch.Tensor | None = None
    reply_was_cut: bool = False
    # For CTC: each clip's target, counted from this row's first audio token. There are none if one does not fit.
    targets: list[ClipTarget] = field(default_factory=list)
    has_too_many_tokens: bool = False
    longest_clip_secs: float = 0.0
    user_turns: int = 0


def _ctc_targets(examples: list[Example]) -> CtcTargets | None:
    """The rows' targets, counted from the first audio token of all."""
    starts = itertools.accumulate((int((example.student.ids == AUDIO_ID).sum()) for example in examples), initial=0)
    targets = [
        dataclasses.replace(target, start=start + target.start)
        for example, start in zip(examples, starts, strict=False)
        for target in example.targets
    ]
    return CtcTargets.of(targets) if targets else None


@dataclass(frozen=True)
class MicroBatch:
    """One forward and backward pass.

    Predicted tokens are in order: cross-entropy's, those with `cached_teacher` states, those that `teacher` gives.
    """

    student: TokenLayout
    audio: AudioLayout
    targets: torch.Tensor
    distilled_ends: torch.Tensor
    cross_entropy_tokens: int
    cached_teacher: torch.Tensor | None
    teacher: TokenLayout | None
    ctc: CtcTargets | None
    rows: int


@dataclass(frozen=True)
class PassSize:
    """What a pass's memory and time depend on. Lengths include any padding."""

    rows: int
    tokens: int
    keys: int  # the tokens, with a prefix or an opening counted for every row that sees it
    opening: int
    teacher_tokens: int
    predicted: int
    audio_tokens: int
    frames: int  # that the encoder must compute

    @classmethod
    def of(cls, batch: MicroBatch, stack_factor: int) -> "PassSize":
        student, audio = batch.student, batch.audio
        tokens, seen = student.ids.numel(), student.segments.ragged.keys if student.segments else None
        frames = len(audio.live.positions) if isinstance(audio.live, PackedClips) else audio.tokens * stack_factor
        return cls(
            rows=batch.rows,
            tokens=tokens,
            keys=tokens if seen is None else len(seen),
            opening=len(student.opening),
            teacher_tokens=batch.teacher.ids.numel() if batch.teacher else 0,
            predicted=len(batch.targets),
            audio_tokens=len(student.audio_at),
            frames=frames if audio.live else 0,
        )

    @classmethod
    def covering(cls, sizes: Iterable["PassSize"]) -> "PassSize":
        """The largest of each length."""
        return cls(*map(max, zip([0] * len(dataclasses.fields(cls)), *map(dataclasses.astuple, sizes), strict=True)))


@dataclass(frozen=True)
class WarmBatch:
    """One rank's part of a step of the warm start. `too_long` counts the rows whose text CTC cannot fit."""

    audio: AudioLayout
    ctc: CtcTargets | None
    too_long: int
    audio_seconds: float
    skipped: list[Any]


@dataclass(frozen=True)
class Share:
    """What a rank tells the others about its batch."""

    tokens: int
    replies: int
    labels: int
    needs: list[tuple[bool, bool]]  # per pass: the encoder, the teacher
    largest: PassSize
    rows: int
    audio_seconds: float
    cut_replies: int
    longest_clip_secs: float
    most_turns: int
    skipped: list[Any]


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step."""

    passes: list[MicroBatch]
    share: Share


@dataclass(frozen=True)
class Collator:
    """`passes` and `max_tokens` both split a batch. `opening` is what rows begin with, if the runner keeps it."""

    packed: bool
    packer: AudioPacker
    passes: int = 1
    max_tokens: int | None = None
    opening: tuple[int, ...] = ()

    def lay_out(self, sequences: list[TokenSequence], prompts: list[np.ndarray] | None = None) -> TokenLayout:
        """`prompts` marks with AUDIO_ID where each row stops being a prompt, for rows in which text replaces audio."""
        if not self.packed:
            return pad(sequences)
        prefixes = shared_prefixes(prompts or [row.inputs for row in sequences])
        return pack(sequences, prefixes, self.packer.fixed_shapes, self.opening)

    def lay_out_teacher(self, examples: list[Example]) -> TokenLayout:
        rows = [example.teacher for example in examples if example.teacher is not None]
        return self.lay_out(rows, [example.student.inputs for example in examples])

    def micro_batch(self, examples: list[Example]) -> MicroBatch:
        plain = [example for example in examples if example.teacher is None]
        cached = [example for example in examples if example.teacher_states is not None]
        live = [example for example in examples if example.teacher is not None and example.teacher_states is None]
        ordered = [*plain, *cached, *live]
        rows = [example.student for example in ordered]
        ends = np.concatenate([row.marks[row.targets] == END_OF_TURN for row in rows])
        cross_entropy_tokens = sum(len(example.student.targets) for example in plain)
        ends[:cross_entropy_tokens] = False
        states = [example.teacher_states for example in cached if example.teacher_states is not None]
        return MicroBatch(
            student=self.lay_out(rows),
            audio=self.packer.lay_out([chunk for example in ordered for chunk in example.chunks]),
            targets=torch.from_numpy(np.concatenate([row.ids[row.targets] for row in rows])),
            distilled_ends=torch.from_numpy(ends),
            cross_entropy_tokens=cross_entropy_tokens,
            cached_teacher=torch.cat(states) if states else None,
            teacher=self.lay_out_teacher(live) if live else None,
            ctc=_ctc_targets(ordered),
            rows=len(rows),
        )

    def warm_batch(self, examples: list[Example], skipped: list[Any]) -> WarmBatch:
        usable = [example for example in examples if example.targets]
        audio = self.packer.lay_out([chunk for example in usable for chunk in example.chunks])
        too_long = sum(example.has_too_many_tokens for example in examples)
        return WarmBatch(audio, _ctc_targets(usable), too_long, sum(one.audio_seconds for one in usable), skipped)

    def _tokens(self, examples: list[Example]) -> int:
        rows = [example.student.inputs for example in examples]
        if not self.packed:
            return len(rows) * max(map(len, rows))
        prefixes = shared_prefixes(rows)
        return sum(map(len, rows)) - sum(map(len, prefixes)) + sum(map(len, set(prefixes)))

    def split(self, examples: list[Example]) -> list[list[Example]]:
        """The fewest passes that fit, of about equal size. A row longer than `max_tokens` gets a pass to itself."""
        by_length = sorted(examples, key=lambda example: -len(example.student.ids))
        for count in itertools.count(min(self.passes, len(examples))):
            groups: list[list[Example]] = [[] for _ in range(count)]
            loads = np.zeros(count)
            for example in by_length:
                lightest = int(loads.argmin())
                groups[lightest].append(example)
                loads[lightest] += len(example.student.ids) - np.argmax(example.student.ids == AUDIO_ID)
            if not self.max_tokens or all(len(rows) == 1 or self._tokens(rows) <= self.max_tokens for rows in groups):
                break
        return groups

    def __call__(self, examples: list[Example], skipped: list[Any] | None = None) -> RankBatch:
        passes = [self.micro_batch(group) for group in self.split(examples)]
        share = Share(
            tokens=sum(len(example.student.targets) for example in examples),
            replies=sum(int((example.student.marks == END_OF_TURN).sum()) for example in examples),
            labels=sum(len(target.labels) for example in examples for target in example.targets),
            needs=[(one.audio.live is not None, one.teacher is not None) for one in passes],
            largest=PassSize.covering(PassSize.of(one, self.packer.stack_factor) for one in passes),
            rows=len(examples),
            audio_seconds=sum(example.audio_seconds for example in examples),
            cut_replies=sum(example.reply_was_cut for example in examples),
            longest_clip_secs=max((example.longest_clip_secs for example in examples), default=0.0),
            most_turns=max((example.user_turns for example in examples), default=0),
            skipped=skipped or [],
        )
        return RankBatch(passes, share)
