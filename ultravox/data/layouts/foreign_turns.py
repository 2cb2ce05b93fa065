"""Rewrites the conversations of other trainers in OpenAI's form, with our placeholder where each clip goes."""

import re
from typing import Any

from ultravox.model.chat.json_text import parse_json
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, carried_audio, is_audio_part, read_list
from ultravox.model.input_errors import InputError

Values = dict[str, Any]

MARKER = "<audio>"
_MARKER_WITH_PATH = re.compile(r"<audio>([^<>]+)</audio>")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "tool_response": "tool"}
_CALL_ROLES = ("function_call", "tool_call")


class MarkerWithoutClip(InputError):
    """The row would train as text, though its writer meant it to be heard."""


def _exchange(asked: Any, answered: Any) -> list[Message]:
    said = (("user", asked), ("assistant", answered))
    return [{"role": role, "content": content} for role, content in said if content is not None]


def from_sharegpt(values: Values) -> Values:
    turns = []
    for turn in read_list(values["messages"], "conversations"):
        if isinstance(turn, dict) and turn.get("from") is not None:
            said = [{"type": "audio", "audio": turn.get("value")}] if turn.get("type") == "audio" else turn.get("value")
            turns.append({"role": turn["from"], "content": said, "loss": turn.get("loss")})
            turns[-1] |= {"weight": turn["weight"]} if "weight" in turn else {}
        elif isinstance(turn, dict) and "human" in turn:  # ms-swift's spelling
            turns += _exchange(turn["human"], turn.get("assistant"))
        else:
            turns.append(turn)
    return values | {"messages": turns}


def from_alpaca(values: Values) -> Values:
    return values | {"prompt": "\n".join(str(values[name]) for name in ("prompt", "input") if name in values)}


def from_nemo(values: Values) -> Values:
    if not isinstance(prompt := values.get("prompt"), str) or "audio" not in values:
        return values
    if "audio_locator" in values:
        prompt = prompt.replace(str(values["audio_locator"]), AUDIO_PLACEHOLDER)
    if AUDIO_PLACEHOLDER not in prompt and MARKER not in prompt:
        prompt = prompt.strip() + f" {AUDIO_PLACEHOLDER}" * _clip_count(values["audio"])
    return values | {"prompt": prompt}


def clip_list(audio: Any) -> list[Any]:
    """A sheet's cell holds a list or a mapping as JSON."""
    if isinstance(audio, str) and re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*["\]]', audio):
        return read_list(audio if audio.lstrip().startswith("[") else f"[{audio}]", "audio")
    return audio if isinstance(audio, list) else [] if audio is None else [audio]


def _clip_count(audio: Any) -> int:
    return len(clip_list(audio))


def _calls(content: Any) -> list[Any]:
    try:
        made = parse_json(content) if isinstance(content, str) else content
    except ValueError as error:
        raise InputError(f"A turn that calls a tool is not valid JSON: {error}.") from error
    return [{"type": "function", "function": call} for call in (made if isinstance(made, list) else [made])]


def _with_our_roles(given: list[Any]) -> list[Any]:
    """What is not a message at all is left for `read_message` to name."""
    turns: list[Any] = []
    for turn in given:
        if isinstance(turn, dict) and isinstance(turn.get("role"), str):
            role = turn["role"].strip().lower()
            unlearnt = {"weight": 0} if turn.get("loss") is False else {}
            turn = {name: value for name, value in turn.items() if name != "loss"} | unlearnt
            if role in _CALL_ROLES:
                # ms-swift gives a turn's words, and each of its calls, as a message of its own.
                goes_on = turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant"
                earlier = turns.pop() if goes_on else {"role": "assistant", "content": ""}
                calls = read_list(earlier.get("tool_calls") or [], "tool_calls") + _calls(turn.get("content"))
                turn = earlier | {"tool_calls": calls} | unlearnt
            else:
                turn["role"] = _ROLES.get(role, role)
        turns.append(turn)
    return turns


def _with_history(values: Values) -> Values:
    pairs = read_list(values["history"], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("'history' must be a list of [question, reply] pairs.")
    last = read_list(values["messages"], "messages") if "messages" in values else _exchange(values.get("prompt"), None)
    rest = {name: value for name, value in values.items() if name != "prompt"}
    return rest | {"messages": [*(turn for pair in pairs for turn in _exchange(*pair)), *last]}


def _parts(turn: Any) -> list[Any]:
    """What the user says in a turn, as a list of parts."""
    content = turn.get("content") if isinstance(turn, dict) and turn.get("role") == "user" else None
    return [{"type": "text", "text": content}] if isinstance(content, str) else content if type(content) is list else []


def _text_of(part: Any) -> str:
    return part["text"] if isinstance(part, dict) and isinstance(part.get("text"), str) else ""


def _with_placeholders(turn: Any, has_markers: bool) -> Any:
    def ours(part: Any) -> Any:
        if is_audio_part(part):
            return {"type": "audio"}
        if not (has_markers and (text := _text_of(part))):
            return part
        return part | {"text": _MARKER_WITH_PATH.sub(MARKER, text).replace(MARKER, AUDIO_PLACEHOLDER)}

    if not (parts := [ours(part) for part in _parts(turn)]):
        return turn
    return turn | {"content": parts[0]["text"] if isinstance(turn["content"], str) else parts}


def _clip_of(part: dict[str, Any]) -> Any:
    named = [part.get(key) for key in ("audio", "audio_url", "path", "url")]
    found = carried_audio(part) or next(filter(None, named), None)
    return found.get("url", found) if isinstance(found, dict) else found


def in_our_form(values: Values, places_clips: bool) -> Values:
    """Clips that the turns carry move to `audio`. With `places_clips`, unplaced ones go first, as in ms-swift.

    `<audio>` is a marker only in a row that has clips and no placeholder of ours.
    """
    values = _with_history(values) if "history" in values else values
    if "messages" in values:
        turns = _with_our_roles(read_list(values["messages"], "messages"))
    elif isinstance(values.get("prompt"), str):
        turns = _exchange(values["prompt"], None)
    else:
        return values
    parts = [part for turn in turns for part in _parts(turn)]
    text = "\n".join(map(_text_of, parts))
    if not _clip_count(values.get("audio")):
        carried = [_clip_of(part) for part in parts if is_audio_part(part)] or _MARKER_WITH_PATH.findall(text)
        values = values | {"audio": [clip for clip in carried if clip]}
    clips, is_placed = _clip_count(values["audio"]), AUDIO_PLACEHOLDER in text or any(map(is_audio_part, parts))
    first = next((place for place, turn in enumerate(turns) if _parts(turn)), None)
    if places_clips and not is_placed and MARKER not in text and first is not None:
        content = turns[first]["content"]
        placed = MARKER * clips + content if isinstance(content, str) else [*[{"type": "audio"}] * clips, *content]
        turns[first] = turns[first] | {"content": placed}
    turns = [_with_placeholders(turn, has_markers=bool(clips) and not is_placed) for turn in turns]
    return values | ({"messages": turns} if "messages" in values else {"prompt": turns[0]["content"]})
