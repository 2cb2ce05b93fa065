"""Fills the cache before step 1.

A result's last bits depend on what it is batched with. Entries are therefore computed in groups fixed by the data
alone, and a group with one entry missing is computed whole, so a run killed here ends with the same bits.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import Row
from ultravox.data.mix import Mix
from ultravox.data.sources.records import estimated_seconds
from ultravox.engine.forward.listening import EncoderInput, encode, encodes_with_hints
from ultravox.engine.forward.packing import TokenLayout
from ultravox.engine.loading.sharding import release_gathered
from ultravox.model.input_errors import InputError
from ultravox.runtime.prefetch import prefetch
from ultravox.runtime.progress import tracked
from ultravox.runtime.stopping import StopRequest
from ultravox.training.batching.batches import Example
from ultravox.training.batching.examples import ExampleMaker, ReadClip
from ultravox.training.batching.loader import Loader
from ultravox.training.cache.policy import CachePlan, group_sizes
from ultravox.training.cache.store import Tensors
from ultravox.training.objectives.root import TrainingRoot

log = logging.getLogger(__name__)

_HEADER_BYTES = 256
_ROWS_PER_SURVEY = 64

# A set, a row of it, a variant of its augmentation, and a clip of that row.
Place = tuple[int, int, int, int]
Entries = dict[str, Tensors]


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class _Preparer:
    """The part of the work that workers do. A row that fails here is left for the step that meets it to report."""

    maker: ExampleMaker
    cache: Any

    def keys(self, rows: list[tuple[Place, Row]]) -> list[tuple[Place, bool, str, bool]]:
        """Each entry's place, whether it is the teacher's, its key, and whether the cache holds it whole."""
        found = []
        for place, row in rows:
            with contextlib.suppress(InputError):
                conversation, _, teacher = self.maker.text_of(row)
                for index, clip in enumerate(conversation.clips if self.cache.encoder_identity else []):
                    found.append(((*place[:3], index), False, self.cache.clip_key(clip, place[2])))
                if teacher is not None and self.cache.teacher_identity:
                    found.append((place, True, self.cache.teacher_key(teacher)))
        return [(*entry, self.cache.holds(entry[2])) for entry in found]

    def clips(self, rows: list[tuple[Place, Row]]) -> tuple[EncoderInput, dict[str, float]]:
        """The encoder's input, and each clip's seconds by its key."""
        clips, seconds = [], {}
        for place, row in rows:
            with contextlib.suppress(InputError):
                clip = read_conversation(row.record, row.entry).clips[place[3]]
                key = self.cache.clip_key(clip, place[2])
                read = self.maker.decode(clip, row, np.random.default_rng(0))
                if self.cache.clip_key(clip, place[2]) == key and key not in seconds:  # not overwritten meanwhile
                    clips.append(read.chunks)
                    seconds[key] = read.seconds
        return EncoderInput.of(self.maker.collator.packer, clips), seconds

    def texts(self, rows: list[tuple[Place, Row]]) -> tuple[TokenLayout | None, dict[str, int]]:
        examples, counts = [], {}
        for _, row in rows:
            _, chat, teacher = self.maker.text_of(row)
            if teacher is not None:
                examples.append(Example(chat.sequence, [], teacher=teacher))
                counts[self.cache.teacher_key(teacher)] = len(teacher.targets)
        return self.maker.collator.lay_out_teacher(examples) if examples else None, counts


class _Filler:
    def __init__(
        self, plan: CachePlan, mix: Mix, root: TrainingRoot, maker: ExampleMaker, loader: Loader, stop: StopRequest
    ) -> None:
        self.plan, self.sets = plan, [mix.sets[index] for index in plan.set_indices]
        self.root, self.ranks, self.workers, self.stop = root, loader.ranks, loader.workers, stop
        self.preparer = _Preparer(maker, plan.cache)
        self.room, self.gave_up = 0.0, False
        self.held: set[str] = set()

    def _prepared(self, function: Callable[[Any], Any], groups: list[list[Place]]) -> Any:
        rows = (
            [(place, self.sets[place[0]].row(place[1], pass_number=place[2])) for place in group] for group in groups
        )
        return contextlib.closing(prefetch(function, rows, self.workers if len(groups) > 1 else 0, self.ranks.device))

    def _survey(self) -> tuple[dict[str, Place], dict[str, Place]]:
        """Each distinct clip, and each distinct teacher text, with the first row that has it."""
        places = [
            (index, row, variant, 0)
            for index, data_set in enumerate(self.sets)
            for row in range(data_set.size)
            for variant in range(self.plan.variants[index])
        ]
        mine = _in_groups(places, _ROWS_PER_SURVEY)[self.ranks.rank :: self.ranks.size]
        with self._prepared(self.preparer.keys, mine) as results:
            parts = tracked(results, "Looking in the cache", len(mine), "group")
            found = [entry for part in itertools.takewhile(lambda _: not self.stop.received, parts) for entry in part]
        self.stop.raise_if_any(self.ranks)
        clips: dict[str, Place] = {}
        texts: dict[str, Place] = {}
        for place, is_text, key, held in sorted(itertools.chain(*self.ranks.gather(found))):
            (texts if is_text else clips).setdefault(key, place)
            self.held.update([key] * held)
        return clips, texts

    def _seconds(self, place: Place) -> float:
        return estimated_seconds(self.sets[place[0]].source.metadata(place[1]))

    def _incomplete(self, entries: dict[str, Place], group_size: int) -> list[list[Place]]:
        groups = _in_groups(list(entries), group_size)
        return [[entries[key] for key in keys] for keys in groups if not self.held.issuperset(keys)]

    def _encode(self, prepared: tuple[EncoderInput, dict[str, float]]) -> Entries:
        root, (clips, seconds) = self.root, prepared
        encoded = root.gathered(lambda: encode(root, clips))
        return {key: ReadClip(*own, seconds[key]).entry() for key, own in zip(seconds, encoded, strict=True)}

    def _teach(self, prepared: tuple[TokenLayout | None, dict[str, int]]) -> Entries:
        layout, counts = prepared
        states = self.root.gathered(lambda: self.root.teach(layout))[: sum(counts.values())].cpu()
        return {
            key: {"states": part} for key, part in zip(counts, states.split(list(counts.values()) or 1), strict=False)
        }

    def _store(self, entries: Entries, write: Callable[[str, Tensors], None]) -> None:
        for key, tensors in entries.items():
            if self.room > 0 and key not in self.held:
                self.room -= sum(tensor.nbytes for tensor in tensors.values()) + _HEADER_BYTES
                try:
                    if self.room <= 0:
                        raise OSError(0, "it reached cache_max_gb")
                    write(key, tensors)
                except OSError as error:
                    self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if not self.gave_up:
            log.warning(
                "The cache in %s cannot grow (%s). Steps compute what it lacks.", self.plan.cache.folder, error.strerror
            )
        self.room, self.gave_up = 0, True

    def _fill(self, label: str, groups: list[list[Place]], prepare: Any, compute: Callable[[Any], Entries]) -> None:
        # Under FSDP every rank must run the model equally often, so the last round is padded with empty groups.
        mine = (groups + [[]] * (-len(groups) % self.ranks.size))[self.ranks.rank :: self.ranks.size]
        with self._prepared(prepare, mine) as results, contextlib.ExitStack() as writer:
            write = writer.enter_context(self.plan.cache.writing_behind())
            for prepared in tracked(results, label, len(mine), "group"):
                self.stop.raise_if_any(self.ranks)
                if not any(self.ranks.gather(self.room > 0)):
                    break
                self._store(compute(prepared), write)
            try:
                writer.close()
            except OSError as error:
                self._give_up(error)

    @torch.no_grad()
    def fill(self) -> None:
        clips, texts = self._survey()
        # Clips of a like length waste the least of the lanes that they share.
        clips = dict(sorted(clips.items(), key=lambda entry: -self._seconds(entry[1])))
        sizes = group_sizes(self.ranks.device.type, encodes_with_hints(self.root), self.plan.text_tokens)
        clip_groups, text_groups = map(self._incomplete, (clips, texts), sizes)
        new_clips, new_texts = sum(map(len, clip_groups)), sum(map(len, text_groups))
        if self.ranks.is_first:
            new_bytes = self.plan.clip_bytes * new_clips / max(len(clips), 1)
            new_bytes += self.plan.teacher_bytes * new_texts / max(len(texts), 1)
            # The sizes are estimates from a sample.
            try:
                self.room = self.plan.cache.make_room({*clips, *texts}, 1.25 * new_bytes, self.plan.limit_bytes)
            except OSError as error:
                self._give_up(error)
        self.room = self.ranks.from_first(self.room) / self.ranks.size
        counts = f"{new_clips} of {len(clips)} clips and {new_texts} of {len(texts)} teacher texts"
        log.info("Caching %s in %s.", counts, self.plan.cache.folder)
        self._fill("Caching the teacher", text_groups, self.preparer.texts, self._teach)
        self._fill("Caching frames", clip_groups, self.preparer.clips, self._encode)
        self.ranks.wait()


def fill_cache(
    plan: CachePlan | None, mix: Mix, root: TrainingRoot, maker: ExampleMaker, loader: Loader, stop: StopRequest
) -> ExampleMaker:
    """Returns a maker that reads the cache."""
    if plan is None:
        return maker
    with stop.deferred():
        _Filler(plan, mix, root, maker, loader, stop).fill()
    release_gathered(root)
    return replace(maker, cache=plan.cache)
