"""Decides whether layers are compiled. The choice depends on no clock, so a resumed run makes the same one."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from ultravox.engine.forward.llm_families import is_dense, packed_family
from ultravox.engine.kernels.compiling import keep_compiled_code, why_not_compilable
from ultravox.engine.kernels.frozen_products import prefers_onednn
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.runtime.ranks import Ranks

log = logging.getLogger(__name__)

_COMPILING_SECONDS = 90
_OLDEST_TORCH = "2.10"
# The seconds that compiling saves in one direction through one layer: in dispatching, and for each token and
# unit of the layer's width, in element-wise work. The method is in docs/performance.md.
_SAVED_EACH_PASS, _SAVED_EACH_VALUE = 2e-4, {"cpu": 1.2e-8, "cuda": 1.1e-10}
# And where compiled layers multiply by oneDNN, for each token and square of the width.
_SAVED_EACH_SQUARE = 8e-11


@dataclass(frozen=True)
class Work:
    """What one rank sends through the LLM, counting forward and backward apart."""

    tokens: float
    passes: float


def _why_auto_declines(config: UltravoxConfig, work: Work, place: torch.device) -> str | None:
    text, device = config.text_config.get_text_config(), place.type
    if packed_family(config.text_config) is None or not is_dense(config.text_config):
        return f"auto leaves a '{text.model_type}' LLM as it is"
    if device not in _SAVED_EACH_VALUE:
        return f"auto does not compile for {device}"
    width = text.hidden_size
    each_token = width * (_SAVED_EACH_VALUE[device] + width * _SAVED_EACH_SQUARE * prefers_onednn(place, config.dtype))
    saved = text.num_hidden_layers * (work.passes * _SAVED_EACH_PASS + work.tokens * each_token)
    if saved < _COMPILING_SECONDS:
        return f"that would save about {saved:.0f} s, and take about {_COMPILING_SECONDS} s"
    return None


def why_not_compiled(wanted: bool | None, config: UltravoxConfig, work: Work, device: torch.device) -> str | None:
    """`wanted` is torch_compile, with None for auto."""
    if wanted is False:
        return "torch_compile is false"
    if torch.__version__ < _OLDEST_TORCH:
        reason = f"compiling needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
        if wanted:
            raise InputError(f"torch_compile is true, but {reason}. Upgrade torch, or remove torch_compile.")
        return reason
    if (family := packed_family(config.text_config)) and family.shares_keys:
        return "this LLM's layers share their keys and values"
    if config.text_model_quantization:
        return "the LLM is quantized"
    return None if wanted else _why_auto_declines(config, work, device)


def choose_compiling(wanted: bool | None, config: UltravoxConfig, work: Work, ranks: Ranks, cache: Path) -> bool:
    """Every rank gets the same answer, and the log gives its reason."""
    if wanted is False:
        return False
    if reason := ranks.from_first(why_not_compiled(wanted, config, work, ranks.device)):
        log.info("Layers are not compiled: %s.", reason)
        return False
    keep_compiled_code(cache / "compiled")
    if problem := next(filter(None, ranks.gather(why_not_compilable(ranks.device))), None):
        log.warning("Layers are not compiled, so this runs eagerly and slower. Compiling fails here: %s", problem)
        return False
    log.info("Layers are compiled%s, so the first steps are slow.", "" if wanted else ", as there is work to repay it")
    return True
