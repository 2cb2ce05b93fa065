"""A sample of a run's rows as training would tokenize them, read from their text and their clips' headers."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ultravox.data.catalog import resolve_entry
from ultravox.data.conversations import Conversation, read_conversation
from ultravox.data.opening import local_files, open_sets, split_names
from ultravox.data.settings import DISTILLATION, SetChoice, SetEntry
from ultravox.data.tokenization import LOSS, NO_LOSS, TokenizedChat, TokenSequence
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.training.batching.batches import Example
from ultravox.training.setup.model_setup import ModelSetup, set_up_processor
from ultravox.training.setup.settings import TrainSettings

_SAMPLED_ROWS = 1000
_ASSUMED_SECONDS, _CHARACTERS_A_SECOND = 16.0, 14
# Without a tokenizer. The template's own text is as long as Llama 3.1's.
_CHARACTERS_A_TOKEN, _TEMPLATE_CHARACTERS = 4, 100
_NOTE_TOKENS = 8

Tokenizer = Callable[[Conversation], TokenizedChat]


@dataclass(frozen=True)
class Sample:
    """An example has no audio, and its `audio_seconds` is what the encoder hears. `notes` says what was assumed."""

    examples: list[Example]
    chances: np.ndarray
    epoch_rows: int | None
    notes: list[str]
    is_local: bool = False  # in any part


def stated_rows(entry: SetEntry, use: str) -> int | None:
    splits = split_names(entry, use)
    stated = [split.num_samples for split in entry.splits or [] if split.name in splits]
    return sum(filter(None, stated)) if stated and all(stated) else None


def _rough_ids(text: str) -> list[int]:
    starts = range(0, len(text), _CHARACTERS_A_TOKEN)
    return [zlib.crc32(text[start : start + _CHARACTERS_A_TOKEN].encode(errors="replace")) for start in starts]


def _rough_chat(most_reply_tokens: int | None, conversation: Conversation) -> TokenizedChat:
    *turns, reply = (f"{one['role']}: {one['content']}{one.get('tool_calls') or ''}" for one in conversation.messages)
    text = " " * _TEMPLATE_CHARACTERS + json.dumps(conversation.tools or "") + "".join(turns) + " assistant: "
    prompt = [token for piece in text.split(AUDIO_PLACEHOLDER) for token in (*_rough_ids(piece), AUDIO_ID)][:-1]
    said = [*_rough_ids(reply.removeprefix("assistant: "))[:most_reply_tokens], 0]
    sequence = TokenSequence(np.array(prompt + said), np.repeat([NO_LOSS, LOSS], [len(prompt), len(said)]))
    return TokenizedChat(sequence, list(map(_rough_ids, conversation.transcripts or [])) or None, False)


def _example(chat: TokenizedChat, seconds: list[float], distils: bool, config: UltravoxConfig) -> Example:
    clips = []
    for place, length in enumerate(seconds):
        # A hint is about as long as what was said.
        said = len(chat.transcripts[place]) if chat.transcripts else length * _CHARACTERS_A_SECOND / _CHARACTERS_A_TOKEN
        note = [0] * (round(said) + _NOTE_TOKENS) if config.hint_config else []
        clips.append([AUDIO_ID] * max(math.ceil(config.estimated_tokens(length)), 1) + note)
    encoded = (
        sum(map(config.encoder.computed_frames, seconds)) / config.encoder.frames_per_second / config.encoder.pooling
    )
    teacher = chat.with_transcripts() if distils and seconds else chat.sequence if distils else None
    return Example(chat.with_clips(clips), [], encoded, teacher, longest_clip_secs=max(seconds, default=0))


def _assumed(settings: TrainSettings, loss: str, config: UltravoxConfig) -> Example:
    seconds = settings.train_dataset_args.max_audio_duration_secs or _ASSUMED_SECONDS
    said = "x" * round(seconds * _CHARACTERS_A_SECOND)
    turns = [{"role": "user", "content": DEFAULT_PROMPT}, {"role": "assistant", "content": said}]
    chat = _rough_chat(settings.max_response_tokens, Conversation(turns[:1], turns[1], None, [], [said]))
    return _example(chat, [seconds], loss == DISTILLATION, config)


def _local(
    settings: TrainSettings, choice: SetChoice, tokenize: Tokenizer, config: UltravoxConfig
) -> tuple[list[Example], int]:
    loss, examples = settings.loss_config.loss_function, []
    [data_set] = open_sets([choice], settings.data_sets, settings.train_dataset_args, "train", loss, settings.cache_dir)
    for row in data_set.spread(_SAMPLED_ROWS):
        with contextlib.suppress(InputError):  # training skips it too
            conversation = read_conversation(row.record, row.entry)
            seconds = [clip.stated_seconds() or 0 for clip in conversation.clips]
            if conversation.reply and max(seconds, default=0) <= row.max_seconds:
                examples.append(_example(tokenize(conversation), seconds, row.loss_function == DISTILLATION, config))
    if not examples:
        raise InputError(f"No row of {choice.name} can be used. `ultravox prepare check` says why.")
    return examples, data_set.size


def sample_rows(settings: TrainSettings, setup: ModelSetup) -> Sample:
    """Hub data is not fetched, so its rows are taken to be at the limits."""
    entries = [resolve_entry(choice.name, settings.data_sets) for choice in settings.train_sets]
    is_local, notes = [local_files(entry) is not None for entry in entries], []
    tokenize: Tokenizer = functools.partial(_rough_chat, settings.max_response_tokens)
    if any(is_local):
        try:
            tokenize = set_up_processor(settings, setup)[1]
        except InputError as error:
            notes.append(f"Tokens are counted as {_CHARACTERS_A_TOKEN} characters each. {error}")
    if not entries or not all(is_local):
        notes.append("Rows that are not on this machine are taken to have one clip at the limit, and its transcript.")
    if not entries:
        return Sample([_assumed(settings, settings.loss_config.loss_function, setup.config)], np.ones(1), None, notes)
    sets = [
        _local(settings, choice, tokenize, setup.config)
        if local
        else ([_assumed(settings, settings.loss_of(choice), setup.config)], stated_rows(entry, "train"))
        for choice, entry, local in zip(settings.train_sets, entries, is_local, strict=True)
    ]
    limit, largest = settings.train_dataset_args.max_samples or math.inf, max(size or 1 for _, size in sets)
    rows = [
        min(size or largest, limit if limit > 0 else math.inf) * one.weight
        for (_, size), one in zip(sets, settings.train_sets, strict=True)
    ]
    chances = np.concatenate([np.full(len(own), count / len(own)) for (own, _), count in zip(sets, rows, strict=True)])
    epoch_rows = sum(map(round, rows)) if all(size for _, size in sets) else None
    return Sample(
        [example for own, _ in sets for example in own], chances / chances.sum(), epoch_rows, notes, any(is_local)
    )
