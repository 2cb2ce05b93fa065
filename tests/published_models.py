"""Tiny LLMs in the layouts that publishers use: inside a multimodal model, in FP8, or in MXFP4."""

import json
import os
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny_models

# Each multimodal model's text family, and what its files put in place of "model." and before "lm_head.".
MULTIMODAL = {
    "gemma3n": ("gemma3n_text", "model.language_model.", ""),
    "gemma4": ("gemma4_text", "model.language_model.", ""),
    "gemma4_unified": ("gemma4_unified_text", "model.language_model.", ""),
    "mistral3": ("ministral3", "language_model.model.", "language_model."),
}
_BLOCKS = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "block_structure": [12, 20]}}}}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
# The config's entry, the scales' name, and the block that one scale covers. The weights' sizes are no multiples of it.
FP8 = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [12, 20]}, "weight_scale_inv", (12, 20)),
    "whole": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale_inv", (99, 99)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 99)),
    "compressed-rows": (_COMPRESSED, "weight_scale", (1, 99)),
    "compressed-blocks": (_COMPRESSED | _BLOCKS, "weight_scale", (12, 20)),
    "undeclared": (None, "weight_scale", (99, 99)),
}


def rewritten(source, folder, weights=None, **config):
    """A copy of a model folder with other weights, or other keys in its config."""
    folder = Path(shutil.copytree(source, folder))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if weights is not None:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def _folder(name):
    return Path(os.environ["ULTRAVOX_TINY_MODELS"]) / name


def multimodal(kind, source=None, folder=None):
    """The text model in `source` with a token tower beside it. transformers could not build Gemma 3n's without timm."""
    family, body, head = MULTIMODAL[kind]
    source, folder = source or tiny_models.llm(family), folder or _folder(kind)
    if not folder.exists():
        weights = {
            body + name.removeprefix("model.") if name.startswith("model.") else head + name: tensor
            for name, tensor in weights_of(source).items()
        }
        rewritten(source, folder, weights | {"model.vision_tower.layers.0.self_attn.q_proj.weight": torch.ones(32, 32)})
        text = json.loads((folder / "config.json").read_text())
        outer = {key: text.pop(key) for key in ["quantization_config"] if key in text}
        (folder / "config.json").write_text(json.dumps({"model_type": kind, "text_config": text} | outer))
    return str(folder)


def fp8(layout="blocks", family="llama"):
    """The folder in FP8, and one with the floats that it stands for."""
    folder, (declared, scale_name, (height, width)) = _folder(f"fp8-{layout}-{family}"), FP8[layout]
    if not folder.exists():
        source, draws = tiny_models.llm(family), torch.Generator().manual_seed(0)
        stored, meant = weights_of(source), weights_of(source)
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            weight, layer = stored[name], name.removesuffix("weight")
            grid = -(-weight.shape[0] // height), -(-weight.shape[1] // width)
            scales = 0.004 + 0.02 * torch.rand(grid, generator=draws)
            each = torch.kron(scales, torch.ones(height, width))[: weight.shape[0], : weight.shape[1]]
            stored[name] = (weight / each).to(torch.float8_e4m3fn)
            stored[layer + scale_name], meant[name] = (
                scales.squeeze() if height == 99 else scales,
                stored[name].float() * each,
            )
            if layout == "whole":
                stored[layer + "activation_scale"] = torch.tensor(0.5)
        rewritten(source, folder / "stored", stored, **({"quantization_config": declared} if declared else {}))
        rewritten(source, folder / "meant", meant)
    return str(folder / "stored"), str(folder / "meant")


def mxfp4():
    """gpt-oss as it is published, and a folder with the floats that it stands for."""
    folder = _folder("mxfp4")
    if not folder.exists():
        options = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 5}
        source = tiny_models.save_llm(folder / "source", "gpt_oss", **options)
        stored, meant, draws = weights_of(source), weights_of(source), torch.Generator().manual_seed(0)
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = stored.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=draws)
            powers = torch.randint(-5, -2, codes.shape[:3], generator=draws)
            stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
            meant[name] = (torch.cat([sizes, -sizes])[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
        rewritten(source, folder / "stored", stored, quantization_config={"quant_method": "mxfp4"})
        rewritten(source, folder / "meant", meant)
    return str(folder / "stored"), str(folder / "meant")


def own_llm(folder):
    """As transformers alone runs it. Only eager attention applies a soft cap."""
    llm = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    llm.generation_config = transformers.GenerationConfig(eos_token_id=2, pad_token_id=2)
    return llm.requires_grad_(False)
