"""Draws a run's steps from a sample of its rows, and lays them out as training would."""

import dataclasses
import math
import os
from dataclasses import dataclass

import numpy as np

from ultravox.data.mix import ROW_OVERHEAD_SECONDS
from ultravox.engine.forward.audio_packing import AudioPacker
from ultravox.engine.forward.packing import shared_prefixes
from ultravox.planning.sampled_rows import Sample
from ultravox.training.batching.batches import Collator, Example, PassSize
from ultravox.training.cache.policy import group_sizes
from ultravox.training.setup.footprint import Footprint, Layout

# The largest step is sought among this many times as many as the run has, so that the run seldom meets a larger one.
_DRAWS_A_STEP, _MOST_DRAWN_ROWS = 20, 1_000_000
_USUAL_STEPS = 5


@dataclass(frozen=True)
class Steps:
    """One rank's part. `usual` is the passes of a few steps. `largest` covers any pass, in a step of `passes`."""

    usual: list[list[PassSize]]
    largest: PassSize
    passes: int


class Workload:
    def __init__(self, sample: Sample, footprint: Footprint) -> None:
        self.sample, self.footprint, self.settings = sample, footprint, footprint.settings
        prompts = [one.student.inputs for one in sample.examples]
        prefixes = shared_prefixes(prompts if prompts[1:] else 2 * prompts)[: len(prompts)]  # one row stands for many
        self._opening = tuple(os.path.commonprefix(prefixes)) if footprint.keeps_openings else ()
        shared = np.array(list(map(len, prefixes))) * footprint.is_packed
        self._tokens = np.array([len(one.student.inputs) for one in sample.examples]) - shared
        self._seconds = np.array([one.audio_seconds for one in sample.examples])

    def step_count(self, processes: int) -> int | None:
        settings, rows = self.settings, self.sample.epoch_rows
        if settings.max_steps > 0 or rows is None:
            return settings.max_steps if settings.max_steps > 0 else None
        global_batch = settings.batch_size * settings.grad_accum_steps * processes
        return math.ceil(settings.num_epochs * math.ceil(rows / global_batch))

    def caching(self, layout: Layout) -> PassSize | None:
        """The largest groups of clips and of texts that fill the cache, if the run may have one."""
        settings, sample, config = self.settings, self.sample, self.footprint.model.config
        rows = (
            (self.step_count(layout.processes) or 0)
            * settings.batch_size
            * settings.grad_accum_steps
            * layout.processes
        )
        if not (settings.cache_max_gb and sample.is_local and (rows > (sample.epoch_rows or 0) or settings.warms_up)):
            return None
        pairs = zip(sample.examples, self._tokens, strict=True)
        read = [own + len(one.teacher.ids) - len(one.student.ids) for one, own in pairs if one.teacher]
        clips, texts = group_sizes(layout.device, bool(config.hint_config), sum(read) / max(len(read), 1))
        # Clips are grouped by length, so the longest come together.
        longest = sorted(one.longest_clip_secs for one in sample.examples)[-clips:]
        frames = math.ceil(sum(map(config.encoder.computed_frames, longest)))
        tokens = int(sum(sorted(read)[-texts:]))
        keys = tokens + texts * len(self._opening)
        return PassSize(texts, 0, keys, len(self._opening), tokens, predicted=0, audio_tokens=0, frames=frames)

    def _passes(self, layout: Layout, rows: np.ndarray) -> list[PassSize]:
        config = self.footprint.model.config
        is_fixed = layout.device == "cuda" or layout.dtype_bytes < 4
        packer = AudioPacker(config.encoder, config.stack_factor, fixed_shapes=is_fixed)
        options = self.settings.grad_accum_steps, layout.max_batch_tokens, self._opening
        collator = Collator(self.footprint.is_packed, packer, *options)

        def size(examples: list[Example]) -> PassSize:
            rate = config.encoder.frames_per_second * config.encoder.pooling
            frames = math.ceil(rate * sum(example.audio_seconds for example in examples))
            return dataclasses.replace(PassSize.of(collator.micro_batch(examples), config.stack_factor), frames=frames)

        return list(map(size, collator.split([self.sample.examples[row] for row in rows])))

    def steps(self, layout: Layout, batch_size: int) -> Steps:
        ranks = layout.processes
        batch = min(batch_size * self.settings.grad_accum_steps * ranks, self.sample.epoch_rows or _MOST_DRAWN_ROWS)
        count = min(_DRAWS_A_STEP * (self.step_count(ranks) or _MOST_DRAWN_ROWS), _MOST_DRAWN_ROWS // batch + 1)
        drawn = np.random.default_rng(0).choice(len(self._tokens), (count, batch), p=self.sample.chances)
        drawn = np.take_along_axis(drawn, np.argsort(-self._seconds[drawn], 1), 1)
        # As the loader deals them: longest first, each to the rank with the least audio so far.
        steps, owners, (loads, tokens) = np.arange(count), np.empty_like(drawn), np.zeros((2, count, ranks))
        for place, rows in enumerate(drawn.T):
            owners[:, place] = owner = loads.argmin(1)
            loads[steps, owner] += self._seconds[rows] + ROW_OVERHEAD_SECONDS
            tokens[steps, owner] += self._tokens[rows]

        def heaviest(step: int, by: np.ndarray) -> list[PassSize]:
            return self._passes(layout, drawn[step][owners[step] == by[step].argmax()])

        largest = [heaviest(int(by.max(1).argmax()), by) for by in (tokens, loads)]
        # Evenly spread by size, so that their mean is near the run's. A step takes as long as its slowest rank.
        spread = np.argsort(tokens.max(1))[(2 * np.arange(_USUAL_STEPS) + 1) * count // (2 * _USUAL_STEPS)]
        usual = [heaviest(step, tokens) for step in spread]
        sizes = [size for passes in (*largest, *usual) for size in passes]
        return Steps(usual, PassSize.covering(sizes), max(map(len, largest)))
