"""Streams whose blocks are slow or fail. As a script, it is one rank that loads one and writes down its batches."""

import json
import sys
from pathlib import Path

from ultravox.cli.terminal import run_command
from ultravox.data.data_set import DataSet
from ultravox.data.mix import Mix
from ultravox.data.settings import SetEntry
from ultravox.data.skip_log import DataFailed
from ultravox.data.sources.streams import Stream
from ultravox.runtime.ranks import join_ranks
from ultravox.training.batching.loader import Loader


class HinderedStream(Stream):
    def hinder(self, block):
        pass

    def _read_block(self, shard, block):
        self.hinder(block)
        return super()._read_block(shard, block)


def mix_of(shard, global_batch=64, hinder=None):
    stream = HinderedStream([str(shard)], shard.parent)
    if hinder:
        stream.hinder = hinder
    return Mix([DataSet(SetEntry("set"), stream, stream.size, 1.0, "CrossEntropy", 60)], global_batch, seed=1)


def lines(rows):
    return [row.record.line for row in rows]


def fail_in_the_last_block(block):
    if block == 3:
        raise OSError("the line went dead")


def main(argv):
    shard, ranks, batches = Path(argv[0]), join_ranks("cpu"), []
    try:
        with Loader(ranks, 1).open(lines, mix_of(shard, hinder=fail_in_the_last_block), range(16)) as opened:
            batches.extend(opened)
    except DataFailed as error:
        shard.with_name(f"{ranks.rank}.json").write_text(json.dumps({"batches": batches, "error": str(error)}))


if __name__ == "__main__":
    sys.exit(run_command(main))
