"""Reads the keys that only the original Ultravox trainer has, so that its recipes run as they are."""

import copy
import logging
from typing import Any

from ultravox.cli.typed_values import convert

log = logging.getLogger(__name__)

_GROUPS = ("train_dataset_args", "val_dataset_args", "eval_dataset_args")
# A switch, with our key and the value that it stands for when it is on.
_SWITCHES = {"bf16_training": ("data_type", "bfloat16"), "train_on_inputs": ("loss_mask_type", "all")}
_UNUSED = {
    "logs_dir": "logs are written to output_dir",
    "verbose": "there is one level of logging",
    "disable_layerdrop": "LayerDrop is always off",
    "ignore_data_skip": "a resumed run finds its rows without reading earlier ones",
    "val_accum_steps": "validation keeps no logits",
} | {f"{group}.batch_size": "batch_size, val_batch_size and eval_batch_size size the batches" for group in _GROUPS}
_ABSENT = object()


def _take(keys: dict[str, Any], dotted: str) -> Any:
    group, _, name = dotted.rpartition(".")
    within = keys.get(group) if group else keys
    return within.pop(name, _ABSENT) if isinstance(within, dict) else _ABSENT


def in_our_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Where a recipe has both kinds, our key wins. The log says what became of each of the original's."""
    keys = copy.deepcopy(given)
    for theirs, (ours, value) in _SWITCHES.items():
        if convert(keys.pop(theirs, None), bool | None, theirs):
            if keys.setdefault(ours, value) == value:
                log.info("%s is read as %s: %s.", theirs, ours, value)
            else:
                log.warning("%s is unused, as %s is %s.", theirs, ours, keys[ours])
    for theirs, reason in _UNUSED.items():
        if _take(keys, theirs) is not _ABSENT:
            log.warning("%s is unused: %s.", theirs, reason)
    return keys
