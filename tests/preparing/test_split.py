import collections
import shutil

import numpy as np
import pytest
import soundfile

from tests.recordings import noise, read_rows, write_rows
from ultravox import api
from ultravox.model.input_errors import InputError


def recorded(folder, count):
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", noise(4000, number), 16000)


def homes(folder, column):
    found = collections.defaultdict(set)
    for file in folder.glob("*.jsonl"):
        for row in read_rows(file):
            found[row[column]].add(file.stem)
    return found


# Take `take` of thing `n`, whose own file is number 3n + take.
KINDS = {
    "copies": lambda n, take: {"audio": f"copy-{n}-{take}.wav"},
    "a shared clip": lambda n, take: {"audio": [f"{3 * n}.wav", f"{3 * n + take}.wav"][::-1]},
    "segments": lambda n, take: {"audio": f"{3 * n}.wav", "start": take / 20, "end": (take + 1) / 20},
    "takes": lambda n, take: {"audio": f"{3 * n + take}.wav", "text": [f"go {n}", f"Go, {n}!", f" GO  {n}"][take]},
    "typed repeats": lambda n, take: {"prompt": f"go {n}", "response": str(take)},
    "speakers": lambda n, take: {"audio": f"{3 * n + take}.wav", "Speaker": f"{'sSs'[take]}{n}"},
    "client ids": lambda n, take: {"audio": f"{3 * n + take}.wav", "client_id": n},
}


@pytest.mark.parametrize(("kind", "packed"), [*((kind, False) for kind in KINDS), ("segments", True)])
def test_whatever_shares_a_recording_a_sentence_or_a_speaker_is_in_one_split(kind, packed, tmp_path):
    recorded(tmp_path, 30)
    places = [(n, take) for take in range(3) for n in range(10)]
    for n, take in places:
        shutil.copy(tmp_path / f"{n}.wav", tmp_path / f"copy-{n}-{take}.wav")
    rows = write_rows(tmp_path / "rows.jsonl", [KINDS[kind](n, take) | {"thing": n} for n, take in places])
    rows = api.pack(input=rows, output=tmp_path / "packed") if packed else rows
    found = homes(api.split(input=rows, output=tmp_path / "out", test=0.3, validation=0.3), "thing")
    assert sorted(map(sorted, found.values())) == [["test"]] * 3 + [["train"]] * 4 + [["validation"]] * 3


@pytest.mark.parametrize("seed", range(3))
def test_links_through_other_rows_count_and_the_log_names_them(seed, tmp_path, log):
    recorded(tmp_path, 100)
    drawn = np.random.default_rng(seed).integers(100, size=(50, 3)).tolist()
    rows = [{"audio": f"{audio}.wav", "text": f"go {text}", "speaker": speaker} for audio, text, speaker in drawn]
    folder = api.split(input=write_rows(tmp_path / "rows.jsonl", rows), output=tmp_path / "out", seed=seed)
    assert {len(own) for column in rows[0] for own in homes(folder, column).values()} == {1}
    assert "share a recording or sentence or speaker stay together" in log.text


def test_speakers_who_all_read_the_same_sentences_are_refused_until_one_is_chosen(tmp_path, log):
    recorded(tmp_path, 25)
    rows = [{"audio": f"{n}.wav", "text": f"go {n % 5}", "client_id": n // 5} for n in range(25)]
    keys = {"input": write_rows(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(InputError, match=r"1 group\(s\) cannot fill.*--group_by speaker, text"):
        api.split(**keys, output=tmp_path / "speaker")
    for column in ("speaker", "text", "audio"):
        folder = api.split(**keys, output=tmp_path / column, group_by=column)
        assert {len(own) for own in homes(folder, column.replace("speaker", "client_id")).values()} == {1}
    assert "5 sentence(s) are in more than one split" in log.text


def test_a_held_out_split_with_next_to_nothing_is_refused(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"go {min(n, 2)}"} for n in range(100)])
    with pytest.raises(InputError, match="only 1 of 100 rows are left for test"):
        api.split(input=rows, output=tmp_path / "out")
