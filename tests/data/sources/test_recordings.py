"""Each label goes with its own sound: in videos, in files with several tracks, and under scrolling captions."""

import fractions

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.formats import clock, write_lines
from tests.data.opened import conversations
from tests.recordings import speech, write_rows
from ultravox import api
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.input_errors import InputError

CODECS = {".mkv": ("flac", "mpeg4"), ".webm": ("libopus", "libvpx"), ".mp4": ("aac", "mpeg4")}


def write_video(path, tracks, delay=0):
    """Each track says a word a second, from `delay` seconds after the picture starts."""
    with av.open(str(path), "w") as container:
        video = container.add_stream(CODECS[path.suffix][1], rate=1, width=16, height=16)
        streams = [container.add_stream(CODECS[path.suffix][0], rate=16000, layout="mono") for _ in tracks]
        for stream, text in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(speech(text, word_seconds=1)[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 16000, delay * 16000, fractions.Fraction(1, 16000)
            container.mux([*stream.encode(frame), *stream.encode(None)])
        for picture in [*(av.VideoFrame(16, 16, "yuv420p") for _ in range(6)), None]:
            container.mux(video.encode(picture))


def write_cues(path, cues):
    write_lines(path, (f"{n}\n{clock(start)} --> {clock(end)}\n{text}\n" for n, (start, end, text) in enumerate(cues)))


def assert_each_hears_its_text(rows, texts):
    assert [row.transcripts[0] for row in rows] == texts
    for row, text in zip(rows, texts, strict=True):
        heard, wanted = row.clips[0].read(9), speech(text, word_seconds=1)
        assert np.corrcoef(*(np.abs(np.fft.rfft(one, len(wanted))) for one in (heard, wanted)))[0, 1] > 0.95


def cues_read(folder, cues):
    (folder / "a.wav").touch()
    write_cues(folder / "a.srt", cues)
    return [(row.clips[0].start, row.clips[0].end, *row.transcripts) for row in conversations(folder)]


@pytest.mark.parametrize("suffix", CODECS)
def test_each_cue_has_its_own_sound_when_the_audio_starts_after_the_picture(suffix, tmp_path):
    write_cues(tmp_path / "in/a.srt", [(2, 3, "yes"), (3, 4, "no"), (4, 5, "go")])
    write_video(tmp_path / f"in/a{suffix}", ["yes no go up"], delay=2)
    assert_each_hears_its_text(conversations(tmp_path / "in"), ["yes", "no", "go"])
    cut = api.segment(input=str(tmp_path / "in"), output=tmp_path / "cut.jsonl")
    assert_each_hears_its_text(conversations(cut), ["yes no go"])


def test_of_two_tracks_neither_is_taken_unasked_and_the_chosen_one_is_kept_by_prepare(tmp_path):
    write_video(path := tmp_path / "a.mkv", ["yes", "no"])
    for track in (None, 2, -1):
        with pytest.raises(InputError, match=r"has 2 audio track.*audio_track"):
            read_audio(path, track=track)
    rows = [
        {"audio": "a.mkv", "audio_track": 0, "text": "yes"},
        {"audio": {"path": "a.mkv", "audio_track": 1}, "text": "no"},
    ]
    manifest = write_rows(tmp_path / "rows.jsonl", rows)
    found = conversations(tmp_path / "rows.jsonl")
    assert_each_hears_its_text(found, ["yes", "no"])
    assert found[0].clips[0].digest() != found[1].clips[0].digest()
    copied = api.split(input=manifest, output=tmp_path / "split", validation=0, test=0) / "train.jsonl"
    assert_each_hears_its_text(conversations(copied), ["yes", "no"])
    assert_each_hears_its_text(conversations(api.pack(input=manifest, output=tmp_path / "packed")), ["yes", "no"])
    write_cues(tmp_path / "a.srt", [(0, 1, "no")])
    unlabelled = write_rows(tmp_path / "bare.jsonl", [{"audio": "a.mkv", "audio_track": 1}])
    assert_each_hears_its_text(conversations(api.segment(input=unlabelled, output=tmp_path / "cut.jsonl")), ["no"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["yes", "no", "go up"]), min_size=2, max_size=8), st.integers(2, 3), st.booleans())
def test_a_line_that_scrolls_through_several_cues_is_said_once(tmp_path_factory, lines, height, holds_between):
    lines, cues = [f"{line} {number % 4}" for number, line in enumerate(lines)], []
    for number in range(len(lines)):
        shown = lines[: number + 1][-height:]
        cues.append((number, number + 0.99, "\n".join(shown)))
        if holds_between:  # YouTube's show what stays for 10 ms
            cues.append((number + 0.99, number + 1, "\n".join(shown[1 - height :])))
    assert cues_read(tmp_path_factory.mktemp("cues"), cues) == [(n, n + 0.99, line) for n, line in enumerate(lines)]


def test_what_is_really_said_twice_stays_and_a_cue_that_lingers_ends_with_its_words(tmp_path):
    plain = [(0, 1, "no"), (1, 2, "no"), (2, 3, "go\nup"), (3, 4, "yes")]
    assert [text for *_, text in cues_read(tmp_path, plain)] == ["no", "no", "go up", "yes"]
    scrolling = [(0, 1, "go"), (1, 2, "go\nno"), (2, 3, "no\nno"), (9, 10, "no")]
    assert [text for *_, text in cues_read(tmp_path, scrolling)] == ["go", "no", "no", "no"]
    lingering = [(0, 2, "yes"), (1, 3, "no"), (2, 3, "go")]
    assert cues_read(tmp_path, lingering) == [(0, 1, "yes"), (1, 2, "no"), (2, 3, "go")]
