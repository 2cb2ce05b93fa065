"""Works out whether a run can have the warm start, and its model the CTC guide. The log says why not."""

import logging

from ultravox.data.data_set import DataSet
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.network.config import TRANSCRIPT
from ultravox.model.steering.ctc_guide import check_guide
from ultravox.training.objectives.alignment import Vocabulary
from ultravox.training.setup.settings import TrainSettings

log = logging.getLogger(__name__)


def warm_start_vocabulary(settings: TrainSettings, chat: ChatText, sets: list[DataSet]) -> Vocabulary | None:
    if settings.alignment_config.steps and settings.model_load_dir:
        log.info("The warm start is off, as the projector comes from model_load_dir.")
    if settings.alignment_config.weight and not settings.alignment_config.steps:
        log.warning("alignment_config.weight is not used, as alignment_config.steps is 0.")
    if not settings.warms_up:
        return None
    if len((vocabulary := Vocabulary(chat, sets)).ids) > 1:
        return vocabulary
    log.warning(
        "The warm start is off, as no training clip has a transcript in 'text'. `prepare transcribe` adds them."
    )
    return None


def settle_ctc_guide(
    settings: TrainSettings, processor: UltravoxProcessor, sets: list[DataSet], vocabulary: Vocabulary | None
) -> None:
    config = processor.config
    if not sets:
        check_guide(config)
        return
    config.ctc_tokens = None
    if not settings.ctc_guide:
        return
    if not (vocabulary and settings.alignment_config.weight):
        reason = "the steps train the projector without CTC. That takes a warm start, and alignment_config.weight"
    elif config.task != TRANSCRIPT:
        reason = "the rows do not answer the model's default prompt with their transcripts"
    else:
        config.ctc_tokens = " ".join(map(str, vocabulary.ids))
        return
    log.warning("ctc_guide is off, as %s.", reason)
    settings.ctc_guide = config.ctc_guide = 0.0
