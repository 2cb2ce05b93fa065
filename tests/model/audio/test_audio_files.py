"""Each file is heard rightly, or refused with its true cause."""

import fractions
import io
import struct
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recordings import noise, speech
from ultravox.data.clips import Clip
from ultravox.model.audio.waveforms import read_audio, resample, stream_audio, to_waveform
from ultravox.model.input_errors import InputError

WORDS = speech("yes no go up down")
# Silence first, so that a length guessed from the first frames' bit rate is far too long.
LATE = np.concatenate([np.zeros(64000, np.float32), noise(64000)])


def encoded(form, codec, samples=LATE, rate=16000, varies=False, starts=(0,), video_seconds=0, **options):
    with av.open(file := io.BytesIO(), "w", format=form, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        if varies:
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 236
        if video_seconds:
            video = container.add_stream("libvpx", rate=1, width=16, height=16)
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, fractions.Fraction(1, rate)
        packets = [*stream.encode(frame), *stream.encode(None)]
        for place, packet in enumerate(packets):
            packet.pts = packet.dts = packet.pts + int(starts[place * len(starts) // len(packets)] / packet.time_base)
        container.mux(packets)
        for second in range(video_seconds + bool(video_seconds)):
            container.mux(video.encode(av.VideoFrame(16, 16, "yuv420p") if second < video_seconds else None))
    return file.getvalue()


def wav(samples, subtype="PCM_16", rate=16000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format="WAV", **options)
    return file.getvalue()


def assert_hears(heard, wanted=WORDS, error=0.01):
    assert len(heard) == len(wanted)
    assert np.linalg.norm(heard - wanted) < error * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("suffix", "subtype"), [("ulaw", "ULAW"), ("UL", "ULAW"), ("alaw", "ALAW"), ("al", "ALAW"), ("gsm", "GSM610")]
)
def test_headerless_telephone_audio_is_heard_at_8_khz(suffix, subtype, tmp_path):
    soundfile.write(path := tmp_path / f"a.{suffix}", speech("yes no go up down", 8000), 8000, subtype, format="RAW")
    for heard in (read_audio(path), to_waveform({"bytes": path.read_bytes(), "path": path.name})):
        assert_hears(heard, error=0.4 if suffix == "gsm" else 0.05)


def test_a_header_wins_over_a_name_and_bare_samples_are_refused(tmp_path):
    (tmp_path / "a.ulaw").write_bytes(wav(WORDS))
    assert_hears(read_audio(tmp_path / "a.ulaw"))
    (tmp_path / "a.pcm").write_bytes(wav(WORDS)[44:])
    with pytest.raises(InputError, match="no header"):
        read_audio(tmp_path / "a.pcm")


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({"form": "adts", "codec": "aac"}, 8),
        ({"form": "mp3", "codec": "libmp3lame", "varies": True, "write_xing": "0"}, 8),
        ({"form": "webm", "codec": "libopus", "starts": (3,)}, 8),
        ({"form": "webm", "codec": "libopus", "starts": (0, 2)}, 10),
        ({"form": "webm", "codec": "libopus", "video_seconds": 12}, 8),
    ],
    ids=str,
)
def test_a_whole_file_is_read_whatever_length_ffmpeg_gives_it(options, seconds):
    clip = Clip(encoded(**options))
    assert len(clip.read(seconds + 0.5)) / 16000 == pytest.approx(seconds, abs=0.15)
    assert clip.stated_seconds() == pytest.approx(seconds, abs=0.15)
    assert read_audio(clip.file, 1, 2).std() < 0.01 < read_audio(clip.file, seconds - 2, seconds - 1).std()
    with pytest.raises(InputError, match="too long"):
        clip.check_header(seconds - 1)


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("tags", [b"", b"TAG" + bytes(125), b"ID3\3\0\0\0\1\0\0" + noise(4096).tobytes()], ids=len)
def test_mp3s_joined_with_cat_are_heard_to_the_end(rate, tags):
    last = encoded("mp3", "libmp3lame", speech("yes no go up down", rate), rate, id3v2_version="4" if not tags else "0")
    heard = read_audio(encoded("mp3", "libmp3lame", varies=True) + tags + last)
    assert len(heard) / 16000 == pytest.approx(9, abs=0.25)
    assert np.correlate(heard[-20000:], WORDS).max() > 0.8 * WORDS @ WORDS


def test_the_limit_holds_while_decoding_where_the_header_has_no_length():
    with pytest.raises(InputError, match="too long"):
        read_audio(encoded("webm", "libopus", live="1"), max_seconds=2)


def test_an_inverted_channel_does_not_cancel_the_speech():
    pair = np.stack([WORDS, -0.9 * WORDS], 1)
    assert_hears(read_audio(wav(pair)), error=0.06)
    assert_hears(to_waveform(pair), error=0.06)
    assert_hears(read_audio(wav(np.stack([WORDS, noise(16000)], 1))), (WORDS + noise(16000)) / 2)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_a_big_endian_wav_is_heard(subtype):
    content = wav(np.stack([WORDS, WORDS], 1), subtype, endian="BIG")
    assert content.startswith(b"RIFX")
    assert_hears(read_audio(content))
    assert_hears(read_audio(content, 0.6, 0.9), WORDS[9600:14400])


def test_floats_at_integer_scale_are_scaled_or_refused():
    assert_hears(read_audio(wav((WORDS * 2**15).round(), "FLOAT")))
    assert_hears(to_waveform((WORDS * 2**15).round()))
    assert_hears(read_audio(wav(WORDS * 4, "FLOAT")), WORDS * 4)
    with pytest.raises(InputError, match="between -1 and 1"):
        read_audio(wav(WORDS * 2**31, "FLOAT"))


def test_a_wav_with_more_than_its_header_says_is_refused_and_one_with_tags_is_not():
    whole = wav(WORDS)

    def stating(length):
        return whole[:4] + struct.pack("<I", 36 + length) + whole[8:40] + struct.pack("<I", length) + whole[44:]

    with pytest.raises(InputError, match="more audio than its header says"):
        read_audio(stating(8000))
    with pytest.raises(InputError, match="several WAV files"):
        read_audio(whole + whole)
    for content in (stating(0), whole + b"LIST" + struct.pack("<I", 20000) + bytes(20000), whole + bytes(100)):
        assert_hears(Clip(content).read(2))


def test_a_recording_that_was_never_closed_or_has_a_tag_at_its_end_is_not_taken_for_a_cut_one():
    whole, opus = wav(WORDS), encoded("ogg", "libopus", WORDS)
    assert_hears(Clip(whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:]).read(2))
    assert len(Clip(opus + b"TAG" + bytes(125)).read(2)) == len(WORDS)
    unclosed = encoded("ogg", "libopus").rpartition(b"OggS\0")[0]
    assert len(Clip(unclosed).read(9)) >= 7 * 16000


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        (Clip(wav(WORDS), 1e300), "ends before"),
        (Clip(wav(WORDS), 1e6), "ends before"),
        (Clip(wav(WORDS), 0, 1e300), "too long"),
        (Clip(wav(WORDS[:1])), "too short"),
        (Clip(wav(WORDS[:1], rate=48000)), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_clip_with_nothing_to_hear_names_its_cause(clip, cause):
    with pytest.raises(InputError, match=cause):
        clip.read(600)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 15000), st.integers(1, 16000), st.floats(0.01, 1))
def test_any_segment_in_pieces_of_any_size_is_that_part_of_the_whole(first, length, piece_seconds):
    content, last = wav(noise(32000), "FLOAT"), first + length
    pieces = stream_audio(content, first / 16000, last / 16000, piece_seconds=piece_seconds)
    assert np.array_equal(np.concatenate(list(pieces)), noise(32000)[first:last])


@pytest.mark.parametrize(("form", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("webm", "libopus")])
def test_a_damaged_file_is_heard_or_refused_and_never_crashes(form, codec):
    whole, rng, refused = encoded(form, codec, WORDS), np.random.default_rng(0), 0
    for _ in range(60):
        content = bytearray(whole[: rng.choice([len(whole), rng.integers(1, len(whole))])])
        for place in rng.integers(0, min(len(content), rng.choice([60, 600])), 3):
            content[place] = rng.integers(256)
        try:
            assert np.isfinite(read_audio(bytes(content), max_seconds=5)).all()
        except InputError:
            refused += 1
    assert 0 < refused < 60


def peak_megabytes(content, seconds):
    tracemalloc.start()
    try:
        assert len(read_audio(content, max_seconds=600)) / 16000 == pytest.approx(seconds, abs=0.1)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_a_tiny_file_of_many_samples_is_decoded_in_little_memory():
    with soundfile.SoundFile(file := io.BytesIO(), "w", 192_000, 8, format="FLAC") as flac:
        for _ in range(60):
            flac.write(np.zeros((192_000, 8), np.int16))
    assert peak_megabytes(file.getvalue(), 60) < 100
    assert peak_megabytes(encoded("webm", "libopus", WORDS, starts=(0, 400)), 401) < 100


@pytest.mark.parametrize("rate", [8000, 44100])
def test_pieces_leave_no_seam_and_a_quiet_one_keeps_the_files_scale(rate):
    samples = np.concatenate([(noise(rate) * 2**15).round(), noise(rate).clip(0).round(1) > 0])
    pieces = list(stream_audio(wav(samples, "FLOAT", rate), piece_seconds=0.3))
    assert len(pieces) > 3
    assert np.array_equal(np.concatenate(pieces), resample(samples / 2**15, rate, 16000))


def test_a_playlist_given_as_bytes_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(wav(WORDS))
    with pytest.raises(InputError, match="not audio"):
        read_audio(b"ffconcat version 1.0\nfile a.wav\n")
