"""The conversations that a set gives."""

from ultravox.data.conversations import read_conversation
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice


def conversations(path, entries=(), use="train"):
    (data_set,) = open_sets(
        [SetChoice(str(path))],
        entries,
        DatasetArgs(),
        use,
        cache_dir=str(path.parent if entries == () else entries[0].path + "-cache"),
    )
    return [read_conversation(row.record, row.entry) for row in data_set.sample(data_set.size)]


def conversations_in(path):
    (data_set,) = open_sets([SetChoice(str(path))], [], DatasetArgs(), "test")
    return [read_conversation(data_set.row(index).record, data_set.entry) for index in range(data_set.size)]
