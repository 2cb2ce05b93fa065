import gzip
import json
import shutil

import pytest
import soundfile

from tests import runs
from tests.data.formats import write_lines, write_parquet, write_table
from tests.recordings import manifest, noise, write_rows
from ultravox.data.checksums import clips_checksum
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.model.input_errors import InputError


@pytest.mark.parametrize(("file", "named"), [("data/3.wav", "audio files"), ("noise/street.wav", "noise files")])
def test_a_resume_is_refused_once_a_sound_has_changed_and_goes_on_with_a_copy_of_it(file, named, tmp_path):
    rows = manifest(tmp_path / "data", 4)
    (tmp_path / "noise").mkdir()
    soundfile.write(tmp_path / "noise/street.wav", noise(32000), 16000)
    keys = {"train_augmentations": [{"name": "background_noise", "path": str(tmp_path / "noise")}], "max_steps": 2}
    straight = runs.train(tmp_path / "straight", rows, save_steps=1, save_total_limit=0, **keys)
    stopped, content = runs.cut_back(straight, tmp_path / "run", 1), (tmp_path / file).read_bytes()
    soundfile.write(tmp_path / file, noise(soundfile.info(tmp_path / file).frames, seed=1), 16000)
    assert (tmp_path / file).stat().st_size == len(content)
    with pytest.raises(InputError, match=f"Cannot resume: the checksum of .*{named}"):
        runs.train(stopped, rows, resume=True, **keys)
    (tmp_path / file).write_bytes(content)
    runs.assert_same_bits(runs.train(stopped, rows, resume=True, **keys), straight)


def test_in_a_large_set_of_any_format_a_clip_outside_the_sample_counts_and_a_move_does_not(tmp_path):
    (folder := tmp_path / "here").mkdir()
    names = ["a.wav"] * 1999 + ["é b.wav"]
    rows = [{"audio": name, "text": "yes"} for name in names]
    for name in set(names):
        (folder / name).write_bytes(b"sound")
    write_rows(folder / "part0.jsonl", rows[:900])
    write_rows(folder / "part1.jsonl", rows[900:])
    (folder / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    write_table(folder / "a.csv", rows)
    write_parquet(folder / "a.parquet", rows)
    write_lines(folder / "wav.scp", (f"u{number} {name}" for number, name in enumerate(names)))
    choices = ["part*.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "wav.scp"]

    def checksums(place):
        sets = open_sets([SetChoice(str(place / name)) for name in choices], [], DatasetArgs(), "train")
        return set(map(clips_checksum, sets))

    (before,) = checksums(folder)
    moved = shutil.copytree(folder, tmp_path / "there", copy_function=shutil.copy)
    (folder / names[-1]).write_bytes(b"another sound")
    assert before not in checksums(folder)
    assert checksums(moved) == {before}
