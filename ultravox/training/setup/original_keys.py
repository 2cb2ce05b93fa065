"""Reads the keys that only the original Ultravox trainer has, so that its recipes run as they are."""

import copy
import logging
from typing import Any

from ultravox.cli.typed_values import convert
from ultravox.model.input_errors import InputError
from ultravox.training.setup.original_augmentations import in_our_names

log = logging.getLogger(__name__)

# With the split that each group's sets are read from.
_GROUPS = {"train_dataset_args": "train", "val_dataset_args": "validation", "eval_dataset_args": "test"}
# A switch, with our key and the value that it stands for when it is on.
_SWITCHES = {
    "bf16_training": ("data_type", "bfloat16"),
    "fp16_training": ("data_type", "float16"),
    "train_on_inputs": ("loss_mask_type", "all"),
}
_BATCHES = "batch_size, val_batch_size and eval_batch_size size the batches"
_UNUSED_IN_GROUPS = {
    "batch_size": _BATCHES,
    "shuffle_buffer_size": "a stream is shuffled by its shards and its blocks",
    "max_input_characters": "a row is limited by the LLM's context",
    "language_aware_user_prompts": "the catalog's prompts name the language, and a user_template is used as it is",
}
_UNUSED = {
    "logs_dir": "logs are written to output_dir",
    "verbose": "there is one level of logging",
    "disable_layerdrop": "LayerDrop is always off",
    "ignore_data_skip": "a resumed run finds its rows without reading earlier ones",
    "val_accum_steps": "validation keeps no logits",
    "find_unused_parameters": "DDP is told so wherever it is needed",
    "dataloader_drop_last": "an epoch's last batch may be short, so that every row is used",
    "dynamic_batch_seq_length": _BATCHES,
    "dynamic_batch_input_name": _BATCHES,
    "expected_audio_length_seconds": "it is for another type of model",
} | {f"{group}.{key}": reason for group in _GROUPS for key, reason in _UNUSED_IN_GROUPS.items()}
_ON_TEXT = "Declare sets with no audio as text_only, or set text_only_share, and give text_model_lora_config."
_ONLY_IN_GROUPS = {
    "include_audio": (True, _ON_TEXT),
    "ignore_message_history": (False, "Give the set a user_template, which takes the place of its messages."),
}
# Any other value would make another run than ours, so it is refused, with this advice.
_ONLY_VALUE: dict[str, tuple[Any, str]] = {
    "llm_only_training": (False, f"Every model here has an encoder. {_ON_TEXT}"),
    "use_dynamic_batch": (
        False,
        "Set batch_size. Rows are packed with no padding, and max_batch_tokens bounds a pass.",
    ),
    "model_load_parameters": (None, "The model in model_load_dir is always loaded whole."),
}
_ONLY_VALUE |= {f"{group}.{key}": only for group in _GROUPS for key, only in _ONLY_IN_GROUPS.items()}
_ONLY_VALUE |= {
    f"{group}.split": (split, "Choose the split in the `splits` of a data_sets entry.")
    for group, split in _GROUPS.items()
}
_ABSENT = object()


def _take(keys: dict[str, Any], dotted: str) -> Any:
    group, _, name = dotted.rpartition(".")
    within = keys.get(group) if group else keys
    return within.pop(name, _ABSENT) if isinstance(within, dict) else _ABSENT


def _refuse_other_values(keys: dict[str, Any]) -> None:
    for theirs, (only, advice) in _ONLY_VALUE.items():
        if (given := _take(keys, theirs)) not in (_ABSENT, None, []):
            value = convert(given, bool, theirs) if isinstance(only, bool) else str(given).lower()
            if value != only:
                raise InputError(f"The original's {theirs} cannot be {given!s:.200} here. {advice}")


def in_our_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Where a recipe has both kinds, our key wins. The log says what became of each of the original's."""
    keys = copy.deepcopy(given)
    _refuse_other_values(keys)
    for theirs, (ours, value) in _SWITCHES.items():
        if convert(keys.pop(theirs, None), bool | None, theirs):
            if keys.setdefault(ours, value) == value:
                log.info("%s is read as %s: %s.", theirs, ours, value)
            else:
                log.warning("%s is unused, as %s is %s.", theirs, ours, keys[ours])
    for theirs, reason in _UNUSED.items():
        if _take(keys, theirs) is not _ABSENT:
            log.warning("%s is unused: %s.", theirs, reason)
    if keys.get("val_steps", _ABSENT) is None:
        keys["val_steps"] = 0
    if isinstance(template := keys.get("chat_template"), str) and template.startswith("file://"):
        keys["chat_template"] = template.removeprefix("file://").strip()
    for key in ("train_augmentations", "eval_augmentations"):
        if keys.get(key):
            keys[key] = in_our_names(keys[key], key)
    return keys
