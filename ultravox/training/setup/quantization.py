"""Decides, before any weights load, how a run's LLM is quantized and whether that can work."""

from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.backbones import check_quantizable, open_checkpoint
from ultravox.model.weights.lora_adapters import plain_name
from ultravox.model.weights.quantized_layers import NF4, is_packed
from ultravox.training.setup.settings import TrainSettings


def set_up_quantization(settings: TrainSettings, config: UltravoxConfig, load_dir: str | None) -> None:
    """A loaded model keeps its own quantization, so that it answers before the first step as it did when saved."""
    wanted, loaded = settings.quantization_config.stored(), config.text_model_quantization
    if wanted and loaded and wanted != loaded:
        raise InputError(
            f"quantization_config is {wanted}, but the model in model_load_dir has {loaded}. Remove "
            "quantization_config, or start from an `export` of that model, which is not quantized."
        )
    if not (quantization := wanted or loaded):
        return
    if is_packed(quantization) and settings.text_model_lora_config.unfreeze_layers:
        raise InputError(
            f"Weights that are held as {quantization['mode']} cannot train. Remove text_model_lora_config."
            "unfreeze_layers and use LoRA, or use quantization_config.mode qat on an unquantized model."
        )
    if settings.backend == "xla" or settings.torch_compile:
        raise InputError("A quantized LLM runs with neither backend xla nor torch_compile. Remove one of the two.")
    if wanted and not loaded:
        names = {f"language_model.{name}.weight" for name in check_quantizable(config, wanted["mode"])}
        tuned = load_dir and (not config.text_model_id or names & set(map(plain_name, open_checkpoint(load_dir))))
        if wanted["mode"] == NF4 and tuned:
            raise InputError(
                "nf4 reads the LLM's linear layers from text_model, and the model in model_load_dir stores its own. "
                "Start from the run folder that has its LoRA unmerged, or from `export --quantize int4` of it."
            )
    config.text_model_quantization = quantization
