import itertools
import os
import resource
import time
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.formats import clock, write_lines
from tests.data.opened import conversations
from tests.recordings import noise, read_rows, write_rows
from ultravox import api
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.input_errors import InputError
from ultravox.preparing.speech_spans import join_spans


def join_clips(shared, path, seconds, gap):
    """LibriSpeech clips in a seeded order. Returns the number of the clip that is speaking in each 20 ms, or 0.

    Speech is told by loudness alone, and not by the detector: a tenth of the clip's 95th percentile, or more.
    """
    folder, speaking = shared / "speech/librispeech-mini", []
    rows = read_rows(folder / "train.jsonl")
    with soundfile.SoundFile(path, "w", 16000, 1) as file:
        for number, index in enumerate(np.random.default_rng(0).permutation(len(rows)), 1):
            samples = read_audio(folder / rows[index]["audio"])
            frames = np.pad(samples, (0, -len(samples) % 320 + round(gap * 16000))).reshape(-1, 320)
            speaking += list(number * (frames.std(1) > 0.1 * np.percentile(frames[: len(samples) // 320].std(1), 95)))
            file.write(frames.ravel())
            if len(speaking) >= seconds * 50:
                return np.array(speaking)


def faults(rows, speaking):
    """Shares: of the rows' edges within 40 ms of speech, of those anywhere within a clip, and of speech in no row."""
    spans = [(round(row["start"] * 50), round(row["end"] * 50)) for row in rows]
    edges, left = np.ravel(spans), speaking.copy()
    for start, end in spans:
        left[start:end] = 0
    in_speech = np.mean([speaking[max(edge - 2, 0) : edge + 2].any() for edge in edges])
    in_clip = np.mean([(speaking[:edge].max(initial=0) or -1) in speaking[edge:] for edge in edges])
    return in_speech, in_clip, np.count_nonzero(left) / np.count_nonzero(speaking)


def traced_segment(**keys):
    tracemalloc.start()
    try:
        return read_rows(api.segment(**keys)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_call_is_cut_between_its_clips_a_side_at_a_time_and_then_transcribed(shared, tmp_path):
    speaking = join_clips(shared, tmp_path / "one.wav", 130, gap=2)
    samples = read_audio(tmp_path / "one.wav")
    (tmp_path / "calls").mkdir()
    soundfile.write(tmp_path / "calls/a.wav", np.stack([0 * samples, samples], 1), 16000)
    soundfile.write(tmp_path / "calls/hiss.wav", noise(32000) / 100, 16000)
    rows = read_rows(api.segment(input=tmp_path / "calls", output=tmp_path / "rows.jsonl", by_channel=True))
    assert {(row["audio"], row["channel"]) for row in rows} == {("calls/a.wav", 1)}
    assert max(row["duration"] for row in rows) <= 30 and max(faults(rows, speaking)) <= 0.05
    assert "No speech" in read_rows(tmp_path / "rows.skipped.jsonl")[0]["reason"]
    (short := [row for row in rows if row["start"] > 60][:1])[0]["audio"] = str(tmp_path / "calls/a.wav")
    pieces = read_rows(
        api.segment(input=write_rows(tmp_path / "short.jsonl", short), output=tmp_path / "b.jsonl", max_seconds=3)
    )
    assert len(pieces) > 2 and max(row["duration"] for row in pieces) <= 3
    assert short[0]["start"] <= pieces[0]["start"] < pieces[-1]["end"] <= short[0]["end"]
    keys = {"model": "openai/whisper-tiny", "language": "en", "max_samples": 1}
    (row,) = conversations(api.transcribe(input=tmp_path / "b.jsonl", output=tmp_path / "c.jsonl", **keys))
    assert row.transcripts[0] and (row.clips[0].start, row.clips[0].channel) == (pieces[0]["start"], 1)


@pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_LONG"), reason="joins and cuts an hour of speech")
# The shorter the gap between two clips, the more often a reader's own pause is longer, and is cut instead.
@pytest.mark.parametrize(("gap", "most_in_clip"), [(0, 0.85), (1, 0.15), (2, 0.05)])
def test_an_hour_is_cut_in_flat_memory_and_rarely_in_speech(shared, gap, most_in_clip, tmp_path):
    join_clips(shared, tmp_path / "short.wav", 300, gap)
    speaking = join_clips(shared, tmp_path / "hour.wav", 3600, gap)
    short_peak = traced_segment(input=tmp_path / "short.wav", output=tmp_path / "short.jsonl")[1]
    began, resident = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows, peak = traced_segment(input=tmp_path / "hour.wav", output=tmp_path / "hour.jsonl")
    seconds, grown = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident
    in_speech, in_clip, lost = faults(rows, speaking)
    print(f"{speaking.max()} clips, {len(rows)} rows: {in_speech=:.3f}, {in_clip=:.3f}, {lost=:.4f}")
    print(f"{seconds:.0f} CPU s; heap {short_peak >> 20} MiB for 5 min, {peak >> 20} for 60; resident +{grown >> 10}")
    assert in_speech <= 0.05 and lost < 0.01 and peak < 1.2 * short_peak and grown < 50 << 10
    assert in_clip <= most_in_clip


def test_cues_are_joined_up_to_the_limit_whether_a_folder_or_a_manifest_names_the_recording(tmp_path):
    cues = [(0, 2, "yes"), (2.1, 4, "no"), (4.5, 6, "go"), (5.5, 7, "up"), (9.5, 13, "down")]
    write_lines(tmp_path / "in/a.srt", (f"1\n{clock(start)} --> {clock(end)}\n{text}\n" for start, end, text in cues))
    soundfile.write(tmp_path / "in/a.wav", noise(11 * 16000), 16000)
    manifest = write_rows(tmp_path / "calls.jsonl", [{"audio": "in/a.wav", "speaker": "ann"}])
    for number, source in enumerate((tmp_path / "in", manifest)):
        rows = read_rows(api.segment(input=source, output=tmp_path / f"{number}.jsonl", max_seconds=5))
        found = [(row["start"], row["end"], row["text"]) for row in rows]
        assert found == [(0, 4, "yes no"), (4.5, 7, "go up"), (9.5, 11, "down")]
    assert rows[0]["speaker"] == "ann"


def test_a_transcript_with_no_times_is_kept_whole_or_left_out_and_never_dropped(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(5 * 16000), 16000)
    (tmp_path / "a.txt").write_text("yes")
    assert read_rows(api.segment(input=tmp_path / "a.wav", output=tmp_path / "a.jsonl"))[0]["text"] == "yes"
    with pytest.raises(InputError, match="no times to cut it by"):
        api.segment(input=tmp_path / "a.wav", output=tmp_path / "b.jsonl", max_seconds=2)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 10)), max_size=20), st.integers(10, 40))
def test_groups_keep_every_span_fit_the_limit_and_need_each_cut(parts, limit):
    ends = itertools.accumulate(pause + length for pause, length in parts)
    spans = [(end - length, end) for end, (_, length) in zip(ends, parts, strict=True)]
    groups = join_spans(spans, limit, 4)
    assert [place for group in groups for place in group] == list(range(len(spans)))
    for group in groups:
        assert spans[group[-1]][1] - spans[group[0]][0] <= limit and all(parts[place][0] < 4 for place in group[1:])
    for one, following in itertools.pairwise(groups):
        assert parts[following[0]][0] >= 4 or spans[following[-1]][1] - spans[one[0]][0] > limit
