"""Opens the sets that a run names."""

from pathlib import Path

from ultravox.data.data_set import DataSet
from ultravox.data.json_sources import open_json
from ultravox.data.settings import CROSS_ENTROPY, LONGEST_CLIP_SECONDS, DatasetArgs, SetChoice, SetEntry
from ultravox.model.input_errors import InputError


def open_sets(
    choices: list[SetChoice], entries: list[SetEntry], args: DatasetArgs, split: str, loss_function: str = CROSS_ENTROPY
) -> list[DataSet]:
    sets = []
    for choice in choices:
        if not Path(choice.name).is_file():
            raise InputError(f"The data file {choice.name} does not exist.")
        source = open_json(Path(choice.name))
        sets.append(
            DataSet(
                SetEntry(choice.name, path=choice.name),
                source,
                min(len(source), args.max_samples or len(source)),
                choice.weight,
                choice.loss_function or loss_function,
                args.max_audio_duration_secs or LONGEST_CLIP_SECONDS,
            )
        )
    return sets
