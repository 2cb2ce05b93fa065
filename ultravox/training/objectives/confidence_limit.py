"""Holds some training rows out, and from the model's calls on them sets the confidence that a call must have."""

import dataclasses
import logging
import math
from dataclasses import dataclass

from ultravox.data.data_set import DataSet
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.responder import Responder
from ultravox.engine.loading.sharding import release_gathered
from ultravox.evaluation.answering import Answerer, Asked
from ultravox.evaluation.metrics.call_metrics import judged_calls
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.request import Options
from ultravox.runtime.ranks import Ranks
from ultravox.training.setup.feature_settings import ConfidenceSettings

log = logging.getLogger(__name__)

_MOST_ROWS = 300
_BATCH_ROWS = 16


@dataclass(frozen=True)
class HeldOut:
    """The rows of `whole` from `first` on."""

    whole: DataSet
    first: int

    @classmethod
    def of(cls, data_set: DataSet, share: float) -> "HeldOut":
        """A stream's last rows could be reached only by reading all the others."""
        rows = 0 if data_set.source.is_stream else min(int(share * data_set.size), _MOST_ROWS)
        return cls(data_set, data_set.size - rows)

    @property
    def rest(self) -> DataSet:
        return dataclasses.replace(self.whole, size=self.first)


def limit_for(calls: list[tuple[float, bool]], rows: int, settings: ConfidenceSettings) -> float:
    """`calls` has each call's confidence, and whether it is right. The limit is the higher of two.

    One lets few wrong calls through. Held-out rows are worded as the training rows are, and so are easier than real
    speech. The other is therefore as high as it can be while it withholds few right ones.
    """
    wrong = sorted((confidence for confidence, is_right in calls if not is_right), reverse=True)
    right = sorted(confidence for confidence, is_right in calls if is_right)
    too_many = wrong[int(settings.wrong_share * rows) :]
    for_errors = math.floor(too_many[0] * 1000 + 1) / 1000 if too_many else 0.0
    for_margin = math.floor(right[int(settings.withheld_share * len(right))] * 1000) / 1000 if right else 0.0
    return min(max(for_errors, min(for_margin, settings.highest_margin)), 1.0)


def set_limit(
    held_out: list[HeldOut], settings: ConfidenceSettings, root: ModelRunner, processor: UltravoxProcessor, ranks: Ranks
) -> None:
    """Raises the model's `min_confidence`, and never lowers it."""
    config, responder = root.model.config, Responder(root, processor, _BATCH_ROWS)

    def respond(asked: list[Asked]) -> list[Reply]:
        return responder.answer([one.pieces for one in asked], ranks if root.is_sharded else None)

    answerer = Answerer(responder.preparer, Options(min_confidence=0), ranks, None, _BATCH_ROWS, 0, [])
    answers: list[Answer] = []
    for one in held_out:
        label = f"the held-out rows of {one.whole.entry.name}"
        answers += answerer.answer(one.whole, label, respond, first=one.first).answered.values()
    release_gathered(root)
    if not (calls := judged_calls(answers)):
        log.warning(
            "min_confidence stays %g, as the model made no call on the %d held-out row(s). Train on more rows.",
            config.min_confidence,
            len(answers),
        )
        return
    config.min_confidence = limit = max(config.min_confidence, limit_for(calls, len(answers), settings))
    made = [is_right for confidence, is_right in calls if confidence >= limit]
    counts = f"{sum(made)} right and {made.count(False)} wrong calls, and withholds {len(calls) - len(made)}"
    log.info("min_confidence is %g. On %d held-out rows, the model then makes %s.", limit, len(answers), counts)
