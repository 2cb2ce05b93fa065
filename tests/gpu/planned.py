"""The settings that are rehearsed at full size, and what `plan` says of them."""

import contextlib
import io
import re

from tests import runs
from tests.pretend_cuda import rehearsal
from tests.pretend_cuda.cuda_api import TOTAL_BYTES
from ultravox import plan

EAGER, CHECKPOINTING = "--torch_compile false", "--gradient_checkpointing --keep_products false"
LORA = "--text_model_lora_config.r 16"
# The LLM, the GPUs, the recipe, flags over it, and the kind of rows.
SETTINGS = {
    "70b": ("llama-3.3-70b", 8, "distill_70b", "", {}),
    "8b": ("llama-3.1-8b", 1, "distill_8b", "", {}),
    "70b eager": ("llama-3.3-70b", 8, "distill_70b", EAGER, {}),
    "32b accumulating": (
        "qwen3-32b",
        8,
        "distill_70b",
        f"{EAGER} {CHECKPOINTING} --batch_size 4 --grad_accum_steps 2",
        {},
    ),
    "8b qwen": ("qwen3-8b", 1, "distill_8b", f"{EAGER} {LORA}", {}),
    "8b qlora": ("llama-3.1-8b", 1, "qlora", "", {}),
    "8b shared prompt": ("llama-3.1-8b", 1, "distill_8b", EAGER, {"prompt_words": 3500}),
    "8b own prompts": (
        "llama-3.1-8b",
        1,
        "distill_8b",
        f"{EAGER} {CHECKPOINTING} --batch_size 4",
        {"prompt_words": 3500, "shares_prompt": False},
    ),
    "1b": ("llama-3.2-1b", 1, "distill_1b", EAGER, {}),
    "1b accumulating": ("llama-3.2-1b", 8, "distill_1b", f"{EAGER} --use_fsdp --batch_size 4 --grad_accum_steps 2", {}),
    "1b own prompts": (
        "llama-3.2-1b",
        1,
        "distill_1b",
        f"{EAGER} --batch_size 2",
        {"rows": 40, "prompt_words": 3500, "shares_prompt": False},
    ),
    "1b cached": (
        "llama-3.2-1b",
        1,
        "distill_1b",
        f"{EAGER} {CHECKPOINTING} --batch_size 1 --cache_max_gb 1",
        {"rows": 64},
    ),
    "1b ten clips": ("llama-3.2-1b", 1, "distill_1b", f"{EAGER} --batch_size 4", {"clips": 10}),
    "1b lora, shared prompt": (
        "llama-3.2-1b",
        1,
        "distill_1b",
        f"{EAGER} {LORA} --loss_config.loss_function ce",
        {"prompt_words": 3500},
    ),
    "1b in full": (
        "llama-3.2-1b",
        1,
        "distill_1b",
        f"{EAGER} --text_model_lora_config.unfreeze_layers .* --batch_size 8",
        {},
    ),
}


def flags_of(name, folder):
    llm, gpus, recipe, words, rows = SETTINGS[name]
    names = [recipe] if recipe == "qlora" else dict.fromkeys(["base", "distill_1b", recipe])
    recipes = [runs.ROOT / f"configs/{one}.yaml" for one in names]
    return rehearsal.flags(folder, llm, gpus, ["--config_path", *recipes, *words.split()], **rows)


def planned(words):
    """Its figures by name, in GB and in seconds."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        plan.main([*words, "--device_memory_gb", str(TOTAL_BYTES / 1e9)])
    return {
        name: float(size) for name, size in re.findall(r"^  (\w[\w ]*?) +([\d.]+) (?:GB|s)$", printed.getvalue(), re.M)
    }
