"""Decides whether layers are compiled. The choice depends on no clock, so a resumed run makes the same one."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ultravox.engine.forward.llm_families import is_dense, packed_family
from ultravox.engine.kernels.compiling import keep_compiled_code, why_not_compilable
from ultravox.engine.kernels.frozen_products import prefers_onednn
from ultravox.model.network.config import UltravoxConfig
from ultravox.runtime.ranks import Ranks

log = logging.getLogger(__name__)

_COMPILING_SECONDS = 90
# The seconds that compiling saves a CPU in one direction through one layer: in dispatching, and for each token and
# unit of the layer's width, in element-wise work. The method is in docs/performance.md.
_SAVED_EACH_PASS, _SAVED_EACH_VALUE = 2e-4, 1.2e-8
# And where compiled layers multiply by oneDNN, for each token and square of the width.
_SAVED_EACH_SQUARE = 8e-11


@dataclass(frozen=True)
class Work:
    """What one rank sends through the LLM, counting forward and backward apart."""

    tokens: float
    passes: float


def _why_auto_declines(config: UltravoxConfig, work: Work, ranks: Ranks) -> str | None:
    text, device = config.text_config.get_text_config(), ranks.device.type
    if packed_family(config.text_config) is None or not is_dense(config.text_config):
        return f"auto leaves a '{text.model_type}' LLM as it is"
    if device == "cuda":
        return "compiled layers have not been run on a GPU. --torch_compile true tries them"
    if device != "cpu":
        return f"auto does not compile for {device}"
    width = text.hidden_size
    each_token = width * (_SAVED_EACH_VALUE + width * _SAVED_EACH_SQUARE * prefers_onednn(ranks.device, config.dtype))
    saved = text.num_hidden_layers * (work.passes * _SAVED_EACH_PASS + work.tokens * each_token)
    if saved < _COMPILING_SECONDS:
        return f"that would save about {saved:.0f} s, and take about {_COMPILING_SECONDS} s"
    return None


def choose_compiling(wanted: bool | None, config: UltravoxConfig, work: Work, ranks: Ranks, cache: Path) -> bool:
    """`wanted` is torch_compile, with None for auto. Every rank gets the same answer, and the log gives its reason."""
    if wanted is False:
        return False
    reason = "the LLM is quantized" if config.text_model_quantization else None
    if (family := packed_family(config.text_config)) and family.shares_keys:
        reason = "this LLM's layers share their keys and values"
    if reason := reason or (_why_auto_declines(config, work, ranks) if wanted is None else None):
        log.info("Layers are not compiled: %s.", reason)
        return False
    keep_compiled_code(cache / "compiled")
    if problem := next(filter(None, ranks.gather(why_not_compilable(ranks.device))), None):
        log.warning("Layers are not compiled, so this runs eagerly and slower. Compiling fails here: %s", problem)
        return False
    log.info("Layers are compiled%s, so the first steps are slow.", "" if wanted else ", as there is work to repay it")
    return True
