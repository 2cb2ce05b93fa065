"""Widens a Whisper encoder by idle attention heads, to a width that llama.cpp can run.

llama.cpp counts a chunk's tokens in two ways, and aborts if they differ. One of them rounds up with a bit mask that
suits only powers of two, so whether they agree depends on the width. With a stack factor of 8, only large's does.
"""

import torch
import torch.nn.functional as F

from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import PROJECTOR, UltravoxModel
from ultravox.model.network.config import UltravoxConfig

_FRAMES = 1500


def runnable_width(config: UltravoxConfig) -> int:
    audio, stack = config.audio_config, config.stack_factor
    for width in range(audio.d_model, 4 * audio.d_model, audio.d_model // audio.encoder_attention_heads):
        stride = width * stack
        if ((_FRAMES * width + stride - 1) & ~(stride - 1)) // stride == -(-2 * _FRAMES // stack) // 2:
            return width
    raise InputError(f"llama.cpp aborts on this encoder with stack_factor {stack}. Use --format hf or vllm.")


def _extended(tensor: torch.Tensor, dim: int, width: int, with_mean: bool = False) -> torch.Tensor:
    shape = [*tensor.shape[:dim], width - tensor.shape[dim], *tensor.shape[dim + 1 :]]
    return torch.cat([tensor, (tensor.mean(dim, keepdim=True) * with_mean).expand(shape)], dim)


def _typical_stem_mean(tower: torch.nn.Module) -> torch.Tensor:
    first, second = (tower.get_submodule(name).state_dict() for name in ("conv1", "conv2"))
    hidden = torch.full((1, first["weight"].shape[1], 5), -0.5)  # a quiet frame
    for layer in (first, second):
        hidden = F.gelu(F.conv1d(hidden, layer["weight"].float(), layer["bias"].float()))
    return hidden.mean()


def widened_tensors(model: UltravoxModel, width: int) -> dict[str, torch.Tensor]:
    """The encoder's and the projector's tensors.

    Nothing reads the new channels. They carry the mean of the old ones, which leaves each layer norm as it was but for
    a constant factor. Only the convolutions' share of that mean is not linear, and is taken as constant.
    """
    own_width, tensors = model.config.audio_config.d_model, {}
    shrink = (own_width / width) ** 0.5
    for name, weight in model.audio_tower.named_parameters("audio_tower"):
        (*_, layer, kind), tensor = name.split("."), weight.detach().float()
        if layer.endswith("layer_norm"):
            tensor = _extended(tensor * (shrink if kind == "weight" else 1), 0, width)
        elif layer == "embed_positions":
            tensor = _extended(tensor, 1, width, with_mean=True)
            tensor[:, own_width:] += _typical_stem_mean(model.audio_tower)
        else:
            if kind == "weight" and layer not in ("conv1", "conv2", "fc2"):
                tensor = _extended(tensor, 1, width)
            if layer not in ("conv1", "fc1"):
                tensor = _extended(tensor, 0, width, with_mean=layer in ("out_proj", "fc2"))
        tensors[name] = tensor
    for name, weight in model.multi_modal_projector.named_parameters(PROJECTOR):
        tensor = weight.detach().float()
        if ".ln_pre." in name or ".linear_1." in name:
            frames = F.pad(tensor.unflatten(-1, (-1, own_width)), (0, width - own_width))
            tensor = frames.flatten(-2) * (shrink if ".ln_pre." in name else 1)
        tensors[name] = tensor
    return tensors
