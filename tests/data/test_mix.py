import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import runs
from tests.data.formats import embedded, write_parquet, write_tar
from tests.recordings import spoken_rows
from tests.runs import cut_back
from ultravox.data.data_set import DataSet
from ultravox.data.mix import Mix
from ultravox.data.settings import SetEntry
from ultravox.data.sources import streams
from ultravox.data.sources.records import Record, Source
from ultravox.model.input_errors import InputError


class Numbers(Source):
    fingerprint = ""

    def record(self, index):
        return Record(self.metadata(index), "", index)

    def metadata(self, index):
        return {"duration": 1 + index * 7 % 15}


def data_set(size, weight=1.0, source=None, name="set"):
    return DataSet(SetEntry(name), source or Numbers(), size, weight, "CrossEntropy", 60)


def ids(rows):
    return [(row.entry.name, row.record.file, row.record.line) for row in rows]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(2, 40), st.sampled_from([0.5, 1, 2.5])), min_size=1, max_size=3),
    st.integers(1, 9),
    st.integers(1, 4),
)
def test_weights_are_passes_and_ranks_divide_the_same_batch(shapes, batch, world):
    mix = Mix(
        [data_set(2 * size, weight, name=str(index)) for index, (size, weight) in enumerate(shapes)], batch, seed=1
    )
    seen = collections.Counter()
    for step in range(2 * mix.steps_per_epoch):
        parts = [row for rank in range(world) for row in ids(mix.rows(step, rank, world))]
        assert sorted(parts) == sorted(ids(mix.rows(step)))
        seen.update(parts)
    assert seen == {(str(i), "", row): 2 * weight for i, (size, weight) in enumerate(shapes) for row in range(2 * size)}


def test_a_long_epoch_meets_each_row_once_in_an_order_set_by_the_seed():
    def epoch(seed, number=0):
        mix = Mix([data_set(9000, name="a"), data_set(1000, name="b")], 1000, seed)
        return [row for step in range(10) for row in ids(mix.rows(10 * number + step))]

    assert len(set(epoch(1))) == 10_000
    assert epoch(1) == epoch(1) != epoch(2)
    assert epoch(1) != epoch(1, number=1)
    assert 50 < sum(name == "b" for name, _, _ in epoch(1)[:1000]) < 150


def test_ranks_get_about_equal_work():
    mix = Mix([data_set(640)], 32, seed=0)
    for step in range(20):
        loads = [sum(row.record.values["duration"] + 0.5 for row in mix.rows(step, rank, 4)) for rank in range(4)]
        assert max(loads) < 1.05 * np.mean(loads)


@pytest.fixture
def stream(tmp_path):
    for index, size in enumerate((300, 7, 530)):
        write_parquet(tmp_path / f"{index}.parquet", [{"text": f"{index}-{row}"} for row in range(size)])
    return lambda: streams.Stream([str(tmp_path / f"{index}.parquet") for index in range(3)], tmp_path)


@pytest.mark.parametrize("world", [1, 2, 5])
def test_a_stream_is_split_with_no_row_repeated_or_lost(world, stream, monkeypatch):
    blocks, read = [], streams.Stream._read_block
    monkeypatch.setattr(streams.Stream, "_read_block", lambda *args: blocks.append(args) or read(*args))
    texts = []
    for rank in range(world):
        mix = Mix([data_set(837, source=stream())], 10, seed=3)
        steps = [mix.rows(step, rank, world) for step in range(mix.steps_per_epoch)]
        texts += [row.record.values["text"] for rows in steps for row in rows]
    assert sorted(texts) == sorted(f"{index}-{row}" for index, size in enumerate((300, 7, 530)) for row in range(size))
    assert len(blocks) <= 6 + world - 1
    assert ids(Mix([data_set(837, source=stream())], 10, seed=3).rows(50, rank, world)) == ids(steps[50])


def test_a_failed_read_is_retried_at_the_same_row(stream, monkeypatch):
    source, real_rows, failures = stream(), streams._rows, [400, 100]

    def flaky(file, start):
        for index, row in enumerate(real_rows(file, start), start):
            if failures and index == failures[-1]:
                raise ConnectionResetError(failures.pop())
            yield row

    monkeypatch.setattr(streams, "_rows", flaky)
    assert [source.record(307 + row).values["text"] for row in range(530)] == [f"2-{row}" for row in range(530)]
    assert not failures


def test_a_streamed_run_resumes_exactly_but_only_on_as_many_ranks(tmp_path, log):
    rows = embedded(tmp_path, spoken_rows(tmp_path, 10))
    for index in range(3):
        write_tar(tmp_path / f"{index}.tar", rows * 10)
    shards, keys = (
        str(tmp_path / "*.tar"),
        {"cache_dir": tmp_path, "cache_max_gb": 1, "save_steps": 2, "num_workers": 2},
    )
    straight = runs.train(tmp_path / "straight", shards, **keys)
    assert "it is a stream" in log.text
    runs.assert_same_bits(
        runs.train(cut_back(straight, tmp_path / "resumed", 2), shards, **keys, resume=True), straight
    )
    result = runs.command("train", *runs.flags(straight, shards, **keys, resume=True, backend="ddp", batch_size=4))
    assert "num_processes, which splits streams" in result.stderr


def test_a_weight_that_leaves_no_row_is_refused():
    with pytest.raises(InputError, match="leaves no row"):
        Mix([data_set(3, 0.1)], 2, seed=0)
