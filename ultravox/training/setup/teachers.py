"""Decides, before any weights load, who teaches in a distilled run."""

import logging

from ultravox.data.settings import DISTILLATION
from ultravox.model.audio.processor import load_tokenizer
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.lora_adapters import has_lora
from ultravox.model.weights.model_files import current_revision, portable_id, read_backbone_config
from ultravox.model.weights.quantized_layers import QAT
from ultravox.training.setup.settings import TrainSettings

log = logging.getLogger(__name__)


def set_up_teacher(settings: TrainSettings, config: UltravoxConfig) -> Backbone | None:
    """The LLM that teacher_model names. `config` has no new adapters yet."""
    loss = settings.loss_config
    if loss.teacher_hears_audio and (
        has_lora(config.text_model_lora_config) or settings.audio_model_lora_config.trains
    ):
        raise InputError(
            "teacher_hears_audio needs a frozen encoder, and a model in model_load_dir whose LLM has no adapters. "
            "`export` merges them."
        )
    only_distils = {settings.loss_of(choice) for choice in settings.train_sets} == {DISTILLATION}
    if loss.teacher_hears_audio and only_distils and (config.text_model_quantization or {}).get("mode") != QAT:
        log.warning("Without quantization_config.mode qat, the model equals its teacher, and has nothing to learn.")
    if loss.teacher_model is None:
        return None
    source, role = portable_id(loss.teacher_model), "teacher_model"
    loss.teacher_model = source
    teacher = Backbone("teacher", role, read_backbone_config(source, role), source, current_revision(source, role))
    _ = teacher.model_class  # refuses an LLM that is not causal
    return teacher


def check_vocabulary(teacher: Backbone, vocabulary: dict[str, int]) -> None:
    """Only the tokens need agree. Tables may be padded to different lengths, as Qwen's are."""
    theirs = load_tokenizer(str(teacher.source), teacher.config).get_vocab()
    # An export for vLLM has one token more, which is never read.
    if differing := {token for token, _ in vocabulary.items() ^ theirs.items()} - {AUDIO_PLACEHOLDER}:
        raise InputError(
            f"teacher_model has another vocabulary than text_model: {len(differing)} tokens differ, such as "
            f"{min(differing)!r}. Choose a teacher from the same family."
        )
