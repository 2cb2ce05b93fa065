"""How many processes `transcribe`, `respond` and `speak` start, so that they use every GPU or core."""

import math

import psutil
import torch

from ultravox.cli.launcher import started_by_launcher
from ultravox.cli.value_checks import at_least
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.model_files import read_backbone_config
from ultravox.preparing.jobs import open_input
from ultravox.preparing.settings import SPOKEN_BATCH_ROWS, ModelTaskSettings, RespondSettings, SharedTaskSettings
from ultravox.runtime.cores import usable_cores, user_set_threads
from ultravox.runtime.hardware import choose_device, choose_dtype

# A process with torch and the default voices, and some room.
_BYTES_TO_SPEAK = 1.5e9
# Of a GPU's memory. The rest is for a batch's keys, values and activations.
_SHARE_FOR_WEIGHTS = 0.7


def _fits_each_gpu(settings: RespondSettings, gpus: int) -> bool:
    backbone = Backbone("language_model", "model", read_backbone_config(settings.model, "model"), settings.model, None)
    dtype = choose_dtype(settings.data_type, "cuda")
    with torch.device("meta"):
        size = sum(weight.nbytes for weight in backbone.build(dtype).parameters())
    return size <= _SHARE_FOR_WEIGHTS * min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpus))


def _most_processes(settings: SharedTaskSettings) -> int:
    if not isinstance(settings, ModelTaskSettings):
        fitting = int(psutil.virtual_memory().available / _BYTES_TO_SPEAK)
        return 1 if user_set_threads() else min(usable_cores(), fitting)
    if isinstance(settings, RespondSettings) and (settings.server_url or not settings.model):
        return 1
    # On a CPU, torch's threads use every core with one copy of the model.
    gpus = torch.cuda.device_count() if choose_device(settings.device) == "cuda" else 1
    # One process spreads an LLM that is too large for a GPU over all of them.
    return 1 if gpus > 1 and isinstance(settings, RespondSettings) and not _fits_each_gpu(settings, gpus) else gpus


def processes_for(settings: SharedTaskSettings) -> int:
    """1 if this process is to do the work itself."""
    at_least(1, settings, "num_processes")
    if started_by_launcher():
        return 1
    if settings.num_processes or (most := _most_processes(settings)) <= 1:
        return settings.num_processes or 1
    return min(most, math.ceil(open_input(settings).size / getattr(settings, "batch_size", SPOKEN_BATCH_ROWS)))
