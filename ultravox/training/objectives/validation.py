"""Measures the loss on validation sets."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.data.data_set import DataSet
from ultravox.data.mix import Mix
from ultravox.data.settings import DISTILLATION
from ultravox.data.skip_log import DataFailed, SkipLog
from ultravox.engine.loading.sharding import release_gathered
from ultravox.runtime.progress import tracked
from ultravox.runtime.stopping import StopRequest
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.batching.finishing import open_batches
from ultravox.training.batching.loader import Loader
from ultravox.training.step import StepRunner


@dataclass(frozen=True)
class Validator:
    sets: list[DataSet]
    maker: ExampleMaker
    runner: StepRunner
    batch_size: int
    loader: Loader

    def _loss(self, root: Any, data_set: DataSet, skips: SkipLog, stop: StopRequest) -> tuple[float, int]:
        """The training loss with the whole set as one batch, and its number of tokens."""
        ranks = self.runner.ranks
        mix = Mix([dataclasses.replace(data_set, weight=1.0)], self.batch_size * ranks.size, seed=0, shuffle=False)
        sums, tokens, replies = torch.zeros(2, dtype=torch.float64), 0, 0
        with open_batches(self.loader, self.maker, root, mix, range(mix.steps_per_epoch)) as batches:
            for batch in tracked(batches, f"Validating on {data_set.entry.name}", mix.steps_per_epoch, "batch"):
                stop.raise_if_any(ranks)
                shares = ranks.gather(batch.share)
                skips.add((row for share in shares for row in share.skipped), "validation")
                sums += self.runner.run_passes(root, batch, shares, (1.0, 1.0, 0.0)).cpu()[:2]
                tokens += sum(share.tokens for share in shares)
                replies += sum(share.replies for share in shares)
        if tokens == 0:
            raise DataFailed(f"No row of the validation set {data_set.entry.name} can be used. See {skips.path}.")
        token_sum, end_sum = sum(ranks.gather(sums)).tolist()  # type: ignore[union-attr]
        end_weight = self.runner.eot_loss_weight if data_set.loss_function == DISTILLATION else 0.0
        return token_sum / tokens + end_weight * end_sum / max(replies, 1), tokens

    @torch.no_grad()
    def __call__(self, root: Any, skips: SkipLog, stop: StopRequest) -> dict[str, float]:
        results = {data_set.entry.name: self._loss(root, data_set, skips, stop) for data_set in self.sets}
        release_gathered(root)
        mean = sum(loss * tokens for loss, tokens in results.values()) / sum(tokens for _, tokens in results.values())
        each = {f"val_loss/{name}": loss for name, (loss, _) in results.items()} if len(results) > 1 else {}
        return {"val_loss": mean, **each}
