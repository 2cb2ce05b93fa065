"""Fills the cache before step 1.

A result's last bits depend on what it is batched with. Entries are therefore computed in groups fixed by the data
alone, and a group with one entry missing is computed whole, so a run killed here ends with the same bits.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ultravox.data.data_set import Row
from ultravox.data.prefetch import prefetch
from ultravox.model.input_errors import InputError
from ultravox.training.batches import Example
from ultravox.training.cache_policy import CachePlan
from ultravox.training.examples import ExampleMaker
from ultravox.training.packing import TokenLayout
from ultravox.runtime.ranks import Ranks
from ultravox.training.training_root import TrainingRoot

log = logging.getLogger(__name__)

_CLIPS_PER_GROUP = 8
_TEXTS_PER_GROUP = 32
_ROWS_PER_SURVEY = 64

# A set, a row of it, and a clip of that row.
Place = tuple[int, int, int]
Entries = dict[str, dict[str, torch.Tensor]]


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class _Preparer:
    """The part of the work that workers do. A row that fails here is left for the step that meets it to report."""

    maker: ExampleMaker
    cache: Any

    def keys(self, rows: list[tuple[Place, Row]]) -> list[tuple[bool, str, Place]]:
        found = []
        for place, row in rows:
            with contextlib.suppress(InputError):
                conversation, _, teacher = self.maker.text_of(row)
                for index, clip in enumerate(conversation.clips if self.cache.encoder_identity else []):
                    found.append((False, self.cache.clip_key(clip), (*place[:2], index)))
                if teacher is not None and self.cache.teacher_identity:
                    found.append((True, self.cache.teacher_key(teacher), place))
        return found

    def clips(self, rows: list[tuple[Place, Row]]) -> dict[str, tuple[list[torch.Tensor], float]]:
        prepared = {}
        for place, row in rows:
            with contextlib.suppress(InputError):
                clip = self.maker.text_of(row)[0].clips[place[2]]
                key = self.cache.clip_key(clip)
                features = self.maker.features(clip, row.max_seconds, np.random.default_rng(0))
                if self.cache.clip_key(clip) == key:  # not overwritten meanwhile
                    prepared[key] = features
        return prepared

    def texts(self, rows: list[tuple[Place, Row]]) -> tuple[TokenLayout | None, dict[str, int]]:
        examples, counts = [], {}
        for _, row in rows:
            _, chat, teacher = self.maker.text_of(row)
            if teacher is not None:
                examples.append(Example(chat.sequence, [], teacher=teacher))
                counts[self.cache.teacher_key(teacher)] = len(teacher.targets)
        return self.maker.collator.lay_out_teacher(examples) if examples else None, counts


class CacheFiller:
    def __init__(self, plan: CachePlan, root: TrainingRoot, maker: ExampleMaker, ranks: Ranks, workers: int) -> None:
        self.plan, self.root, self.ranks, self.workers = plan, root, ranks, workers
        self.preparer = _Preparer(maker, plan.cache)
        self.room = 0.0

    def _prepared(self, function: Callable[[Any], Any], groups: list[list[Place]]) -> Any:
        rows = ([(place, self.plan.sets[place[0]].row(place[1])) for place in group] for group in groups)
        return contextlib.closing(prefetch(function, rows, self.workers))

    def _survey(self) -> tuple[dict[str, Place], dict[str, Place]]:
        """Each distinct clip, and each distinct teacher text, with the first row that has it."""
        places = [(index, row, 0) for index, data_set in enumerate(self.plan.sets) for row in range(data_set.size)]
        mine = _in_groups(places, _ROWS_PER_SURVEY)[self.ranks.rank :: self.ranks.size]
        with self._prepared(self.preparer.keys, mine) as results:
            found = list(itertools.chain.from_iterable(results))
        clips: dict[str, Place] = {}
        texts: dict[str, Place] = {}
        for is_text, key, place in sorted(itertools.chain(*self.ranks.gather(found)), key=lambda entry: entry[2]):
            (texts if is_text else clips).setdefault(key, place)
        return clips, texts

    def _incomplete(self, entries: dict[str, Place], group_size: int) -> list[list[Place]]:
        groups = _in_groups(list(entries), group_size) if self.ranks.is_first else []
        missing = [[entries[key] for key in keys] for keys in groups if not all(map(self.plan.cache.holds, keys))]
        return self.ranks.from_first(missing)

    def _encode(self, clips: dict[str, tuple[list[torch.Tensor], float]]) -> Entries:
        frames = iter(self.root.encode_for_cache([chunk for chunks, _ in clips.values() for chunk in chunks]))
        return {
            key: {"seconds": torch.tensor(seconds, dtype=torch.float64)}
            | {str(index): next(frames) for index in range(len(chunks))}
            for key, (chunks, seconds) in clips.items()
        }

    def _teach(self, prepared: tuple[TokenLayout | None, dict[str, int]]) -> Entries:
        layout, counts = prepared
        states = self.root.teach_for_cache(layout)[: sum(counts.values())]
        return {key: {"states": part} for key, part in zip(counts, states.split(list(counts.values())), strict=False)}

    def _store(self, entries: Entries) -> None:
        for key, tensors in entries.items():
            if self.room > 0 and not self.plan.cache.holds(key):
                try:
                    fits = sum(tensor.nbytes for tensor in tensors.values()) + 1024 <= self.room
                    self.room = self.room - self.plan.cache.write(key, tensors) if fits else 0
                    reason = "it reached cache_max_gb"
                except OSError as error:
                    self.room, reason = 0, str(error.strerror)
                if self.room <= 0:
                    log.warning("The cache stops growing (%s). Steps compute the rest.", reason)

    def _fill(self, label: str, groups: list[list[Place]], prepare: Any, compute: Callable[[Any], Entries]) -> Iterator[None]:
        # Under FSDP every rank must run the model equally often, so the last round is padded with empty groups.
        mine = (groups + [[]] * (-len(groups) % self.ranks.size))[self.ranks.rank :: self.ranks.size]
        with self._prepared(prepare, mine) as results:
            hidden = None if mine and self.ranks.is_first else True
            for prepared in tqdm(results, label, len(mine), leave=False, disable=hidden):
                self._store(compute(prepared))
                yield

    @torch.no_grad()
    def fill(self, should_stop: Callable[[], bool]) -> None:
        clips, texts = self._survey()
        clip_groups, text_groups = self._incomplete(clips, _CLIPS_PER_GROUP), self._incomplete(texts, _TEXTS_PER_GROUP)
        if self.ranks.is_first:
            new_bytes = self.plan.clip_bytes * sum(map(len, clip_groups)) / max(len(clips), 1)
            new_bytes += self.plan.teacher_bytes * sum(map(len, text_groups)) / max(len(texts), 1)
            # The sizes are estimates from a sample.
            self.room = self.plan.cache.make_room({*clips, *texts}, 1.25 * new_bytes, self.plan.limit_bytes)
        self.room = self.ranks.from_first(self.room) / self.ranks.size
        log.info(
            "Caching %d of %d clips and %d of %d teacher texts in %s.",
            *(sum(map(len, clip_groups)), len(clips), sum(map(len, text_groups)), len(texts), self.plan.cache.folder),
        )
        for work in (
            self._fill("Caching the teacher", text_groups, self.preparer.texts, self._teach),
            self._fill("Caching frames", clip_groups, self.preparer.clips, self._encode),
        ):
            with contextlib.closing(work):  # type: ignore[type-var]
                if any(any(self.ranks.gather(should_stop())) for _ in work):
                    break
        self.ranks.wait()
