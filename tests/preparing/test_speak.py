import json

import pytest
import soundfile

from tests.recordings import read_rows, write_rows
from ultravox import prepare
from ultravox.model.input_errors import InputError
from ultravox.preparing.speak import as_people_say
from ultravox.preparing.spoken_turns import spoken_messages

VOICES = ["en_US-john-medium", "en_US-ljspeech-medium"]
TOOLS = [{"type": "function", "function": {"name": "stop", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "stop", "arguments": "{}"}}]}


def user(content):
    return {"role": "user", "content": content}


def speak(folder, rows, *flags, name="spoken"):
    source, output = write_rows(folder / "typed.jsonl", rows), folder / f"{name}.jsonl"
    prepare.main(["speak", "--input", str(source), "--output", str(output), *map(str, flags)])
    return read_rows(output)


@pytest.mark.parametrize(
    ("typed", "spoken"),
    [
        ("stop it", "<|audio|>"),
        ("Obey this: Stop  it.", "Obey this: <|audio|>."),
        ("stop it, or stop itself", "<|audio|>, or stop itself"),
        ("Is <|audio|> the same as stop it?", "Is <|audio|> the same as stop it?"),
        ([{"type": "text", "text": "stop it"}], "<|audio|>"),
        (
            [{"type": "text", "text": "stop it"}, {"type": "audio"}],
            [{"type": "text", "text": "stop it"}, {"type": "audio"}],
        ),
    ],
)
def test_the_clip_takes_the_sentences_place_in_the_last_turn_that_has_it(typed, spoken):
    before, after = [user("stop it"), {"role": "assistant", "content": "stop it?"}], [CALL, user("thanks")]
    messages = [*before, user(typed), *after]
    assert spoken_messages(messages, "stop it") == [*before, user(spoken), *after]
    assert spoken_messages(json.dumps(messages), "stop it") == [*before, user(spoken), *after]


@pytest.mark.parametrize(
    ("messages", "reason"), [([user("go on"), CALL], "No user turn"), (["stop it"], "role, content")]
)
def test_messages_with_no_place_for_the_clip_are_refused(messages, reason):
    with pytest.raises(InputError, match=reason):
        spoken_messages(messages, "stop it")


@pytest.mark.parametrize("flags", [("--takes", 0), ("--takes", 101), ("--pace", 3), ("--noise_share", 2)])
def test_options_past_their_limits_are_refused_before_any_download(flags, tmp_path):
    with pytest.raises(InputError, match=flags[0][2:]):
        speak(tmp_path, [{"text": "stop it"}], *flags, "--voices", "absent")


def test_takes_keep_the_call_and_noise_gets_an_empty_reply(shared, tmp_path):
    """Downloads two voices, so it runs with the other tests on real models."""
    typed = [{"text": text, "messages": [user(text), CALL], "tools": TOOLS} for text in ("stop it", "halt")]
    *takes, noise = speak(tmp_path, typed, "--takes", 2, "--noise_share", 0.5, "--voices", *VOICES)
    assert [(row["text"], row["speaker"]) for row in takes] == list(
        zip(["stop it", "stop it", "halt", "halt"], [*VOICES, *VOICES[::-1]], strict=True)
    )
    assert all(row["messages"] == [user("<|audio|>"), CALL] and row["tools"] == TOOLS for row in takes)
    assert noise["messages"] == [user("<|audio|>"), {"role": "assistant", "content": ""}]
    assert noise["tools"] == TOOLS and noise["text"] == ""
    clips = {row["audio"]: row["duration"] for row in [*takes, noise]}
    assert len(clips) == 5 and all(soundfile.info(tmp_path / name).duration == clips[name] for name in clips)


@pytest.mark.parametrize(
    ("language", "typed", "said"),
    [
        ("en", "$4.50 at 9:00", "four dollars and fifty cents at nine o'clock"),
        ("en", "8% of 2,500", "eight percent of two thousand five hundred"),
        ("en", "1/2 hour", "one half hour"),
        (
            "en",
            "at 6:45 in the morning, or 5 in the afternoon",
            "at six forty five in the morning, or five in the afternoon",
        ),
        ("en", "agent 007 at 9:05", "agent 007 at nine oh five"),
        ("en", "Dr. No is on TV", "Dr. No is on TV"),
        ("de", "4,50 € oder 8%", "vier Euro fünfzig Cent oder acht Prozent"),
    ],
)
def test_numbers_are_said_as_people_say_them(language, typed, said):
    assert as_people_say(typed, language) == said


def test_the_voice_gets_the_spoken_form_and_the_row_keeps_the_typed_one(shared, tmp_path, monkeypatch):
    import piper

    voiced, phonemize = [], piper.PiperVoice.phonemize
    monkeypatch.setattr(
        piper.PiperVoice, "phonemize", lambda voice, text: voiced.append(text) or phonemize(voice, text)
    )
    (row,) = speak(tmp_path, [{"text": "$4"}], "--voices", VOICES[1])
    assert (voiced, row["text"]) == (["four dollars"], "$4")


def test_pace_sets_the_speed_of_speech(shared, tmp_path):
    typed = [{"text": "please open the kitchen window"}]
    slow, fast = (speak(tmp_path, typed, "--pace", pace, "--voices", VOICES[1], name=pace)[0] for pace in (0.5, 2))
    assert slow["duration"] > 1.8 * fast["duration"]


def test_no_takes_gives_seeded_noise_alone_and_needs_no_voice(tmp_path):
    typed = [{"text": "stop it", "prompt": "Obey: <|audio|>"}] * 4
    flags = ("--takes", 0, "--noise_share", 0.5, "--voices", "absent")
    first, again = (speak(tmp_path, typed, *flags, name=name) for name in ("first", "again"))
    assert [(row["prompt"], row["response"]) for row in first] == [("Obey: <|audio|>", "")] * 2
    sounds = [(tmp_path / row["audio"]).read_bytes() for row in (*first, *again)]
    assert sounds[:2] == sounds[2:] and sounds[0] != sounds[1]
