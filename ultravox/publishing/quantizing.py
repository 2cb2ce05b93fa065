"""Gives an export's LLM its final weights: as QAT rounded them, or packed as integers."""

import logging
from typing import Any

from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.lora_adapters import has_lora
from ultravox.model.weights.quantized_layers import INTEGERS, QAT, IntLinear
from ultravox.model.weights.rounded_layers import round_to_integers, rounded
from ultravox.publishing.settings import ExportSettings
from ultravox.runs.records import INTEGER_GROUP_SIZE

log = logging.getLogger(__name__)

Quantization = dict[str, Any]


def wanted_packing(settings: ExportSettings, config: UltravoxConfig) -> Quantization | None:
    """A model that is packed already stays so, where the format can hold that."""
    own = config.text_model_quantization or {"mode": None}
    if settings.bits is None:
        return own if own["mode"] == INTEGERS and settings.format == "hf" and not _changes(settings, config) else None
    group_size = own["group_size"] if own["mode"] in (QAT, INTEGERS) else INTEGER_GROUP_SIZE
    return {"mode": INTEGERS, "bits": settings.bits, "group_size": settings.group_size or group_size}


def _changes(settings: ExportSettings, config: UltravoxConfig) -> bool:
    return (
        len(settings.model) > 1 or has_lora(config.text_model_lora_config) or has_lora(config.audio_model_lora_config)
    )


def is_finished(settings: ExportSettings, config: UltravoxConfig) -> bool:
    """Whether the model is packed as wanted, so that rounding it again would only lose precision."""
    packing = wanted_packing(settings, config)
    return packing is not None and packing == config.text_model_quantization and not _changes(settings, config)


def changes_weights(settings: ExportSettings, config: UltravoxConfig) -> bool:
    """Whether the export holds other numbers than its source does."""
    quantized = (config.text_model_quantization or settings.quantize) and not is_finished(settings, config)
    return bool(quantized) or _changes(settings, config)


def rounds_as_trained(trained: Quantization | None, packing: Quantization | None) -> bool:
    return packing is None or trained == packing | {"mode": QAT}


def keeps_the_model(settings: ExportSettings, config: UltravoxConfig) -> bool:
    """Whether the export computes what its one source did, so that the source's scores hold for it."""
    as_trained = rounds_as_trained(config.text_model_quantization, wanted_packing(settings, config))
    return is_finished(settings, config) or (len(settings.model) == 1 and as_trained)


def finish_weights(model: UltravoxModel, trained: Quantization | None, packing: Quantization | None) -> None:
    """`model` is merged, and `trained` is the quantization that it had."""
    llm, as_trained = model.language_model, rounds_as_trained(trained, packing)
    if trained and trained["mode"] == QAT and not (packing and as_trained):
        for layer in quantized_linears(llm).values():
            layer.weight.data = rounded(
                layer.weight.data, trained["bits"], trained["group_size"], model.dtype
            ).contiguous()
    if packing is None:
        if trained:
            log.info("The LLM's %d-bit weights are written as floats. --quantize packs them.", trained["bits"])
        return
    if not as_trained:
        log.info("The model was not trained for this rounding, so its run's scores do not hold for the export.")
    for name, layer in quantized_linears(llm).items():
        packed = IntLinear(layer, packing["bits"], packing["group_size"])
        integers, scales = round_to_integers(layer.weight.data, packing["bits"], packing["group_size"])
        bias = {} if layer.bias is None else {"bias": layer.bias.data}
        llm.set_submodule(name, packed.adopt({"weight": packed.pack(integers), "scales": scales, **bias}))
    model.config.text_model_quantization = packing
