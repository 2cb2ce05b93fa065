"""Whisper's own decoder, writing the transcripts that a model reads as hints.

It is no part of the model's weights: it never trains, and is neither sharded nor saved. The stock `generate` takes only
frames padded to 30 s, with one prompt for the whole batch, so the stock layers are driven from here.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.modeling_whisper import WhisperDecoder

from .backbones import Backbone
from .input_errors import InputError, first_line
from .loop_guard import looping
from .model_files import check_revision, hub_revision
from .ultravox_config import UltravoxConfig

# A loop is this many copies of a stretch that cover this many tokens. A batch waits for its last row, so it is few.
_LOOP_COPIES, _LOOP_TOKENS = 3, 24
# A clip has no speech if Whisper says so, and is unsure of the words that it wrote. Its own limits, 0.6 and -1, are for
# 30 s: on short clips whisper-base gives noise 0.36 to 0.77, and speech in loud noise under 0.15.
_NO_SPEECH_CHANCE, _SURE_LOG_CHANCE = 0.3, -0.7


class _DecoderAlone(WhisperDecoder):
    _keys_to_ignore_on_load_unexpected = [r"encoder\.", "proj_out"]  # noqa: RUF012


def read_whisper_settings(source: str, revision: str | None, language: str | None, **access: Any) -> Any:
    """Whisper's generation config, which names its control tokens."""
    try:
        settings = transformers.GenerationConfig.from_pretrained(
            source, revision=hub_revision(revision) or "main", **access
        )
    except OSError as error:
        raise InputError(f"Hints need a whole Whisper model, and '{source}' is not one: {first_line(error)}") from error
    if not getattr(settings, "no_timestamps_token_id", None):
        raise InputError(f"Hints need Whisper's control tokens, which the generation_config.json of '{source}' lacks.")
    known = settings.lang_to_id if getattr(settings, "is_multilingual", False) else ["<|en|>"]
    if language and f"<|{language}|>" not in known:
        raise InputError(f"hint_config.language: '{source}' does not know '{language}'. Give a code such as en.")
    return settings


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (~allowed).to(dtype) * torch.finfo(dtype).min


class _Reading:
    """The decoder's way through one batch of chunks. Rows are padded on the left."""

    def __init__(self, decoder: Any, frames: Sequence[torch.Tensor]) -> None:
        self.decoder = decoder
        self.frames = pad_sequence([chunk.to(decoder.device, decoder.dtype) for chunk in frames], batch_first=True)
        heard = pad_sequence([self.frames.new_ones(len(chunk), dtype=torch.bool) for chunk in frames], batch_first=True)
        self.frame_mask = _additive(heard, decoder.dtype)[:, None, None]
        self.cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        self.real = heard[:, :0]

    def restart(self) -> None:
        """Forget the tokens, and keep the frames' keys and values."""
        self.cache.self_attention_cache, self.real = transformers.DynamicCache(), self.real[:, :0]

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        # Once their keys are cached, the frames are only asked for their presence.
        self.frames, self.frame_mask, self.real = self.frames[rows, :1], self.frame_mask[rows], self.real[rows]

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """(rows, tokens, width). An id of -1 is padding."""
        decoder, count = self.decoder, ids.shape[1]
        self.real = torch.cat([self.real, ids >= 0], 1)
        columns = torch.arange(self.real.shape[1], device=ids.device)
        mask = _additive(self.real[:, None] & (columns <= columns[-count:, None]), decoder.dtype)[:, None]
        positions = (self.real.cumsum(1)[:, -count:] - 1).clamp(0, decoder.config.max_target_positions - 1)
        hidden = decoder.embed_tokens(ids.clamp(min=0)) + decoder.embed_positions.weight[positions]
        for layer in decoder.layers:
            hidden = layer(hidden, mask, self.frames, encoder_attention_mask=self.frame_mask, cache=self.cache)
        return decoder.layer_norm(hidden)

    def scores(self, states: torch.Tensor) -> torch.Tensor:
        # With so few rows, a CPU is a third faster this way round.
        return (self.decoder.embed_tokens.weight @ states.T).T.float().contiguous()


class HintDecoder:
    def __init__(self, config: UltravoxConfig, device: torch.device, dtype: torch.dtype, **access: Any) -> None:
        own: Any = config.hint_config
        source, revision, self.language = own["model"], own["revision"], own["language"]
        self.context = own.get("context") or ""
        check_revision(source, "audio_model", revision)
        self.settings = read_whisper_settings(source, revision, self.language, **access)
        self._whisper = Backbone("audio_tower", "audio_model", config.audio_config, source, revision)
        self._options = {"device_map": {"": device}, **access}
        hub = {"revision": hub_revision(revision) or "main", "config": self._whisper.quiet_config()}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **hub, **access)
        decoder, report = _DecoderAlone.from_pretrained(
            source,
            dtype=dtype,
            key_mapping={r"^(?:model\.)?decoder\.": ""},
            output_loading_info=True,
            # For one token in 16 bits, a CPU's fused kernel is four times as slow as explicit products.
            attn_implementation="eager" if device.type == "cpu" else "sdpa",
            **hub,
            **self._options,
        )
        self._whisper.check_complete(report["missing_keys"])
        self.decoder = decoder.requires_grad_(False)

    @functools.cached_property
    def encoder(self) -> Any:
        """Whisper's encoder as it was published, for a model whose own has been changed."""
        return self._whisper.load(self.decoder.dtype, **self._options)

    def _first_look(self, reading: _Reading) -> tuple[list[list[int]], list[float]]:
        """The control tokens that begin each transcript, and each chunk's chance of holding no speech.

        Both are judged with no earlier text, which would make Whisper expect speech.
        """
        settings, rows, device = self.settings, len(reading.frames), self.decoder.device
        first, last = settings.decoder_start_token_id, settings.no_timestamps_token_id
        scores = reading.scores(reading.read(torch.full((rows, 1), first, device=device))[:, 0])
        reading.restart()
        no_speech = scores.softmax(1)[:, last - 1].tolist()
        if not getattr(settings, "is_multilingual", False):
            return [[first, last]] * rows, no_speech
        ids = [settings.lang_to_id[f"<|{self.language}|>"]] if self.language else list(settings.lang_to_id.values())
        languages = [ids[place] for place in scores[:, ids].argmax(1).tolist()]
        return [[first, language, settings.task_to_id["transcribe"], last] for language in languages], no_speech

    def _earlier_text(self, hot_words: Sequence[str]) -> list[int]:
        """Whisper takes the context and the terms for what was said before, and so spells words the same way."""
        context, terms = (
            self.tokenizer.encode(text and f" {text}", add_special_tokens=False, split_special_tokens=True)
            for text in (self.context, ", ".join(hot_words) + "." if hot_words else "")
        )
        room = self.decoder.config.max_target_positions // 2 - 1
        ids = context[: max(room - len(terms), 0)] + terms[:room]
        return [self.settings.prev_sot_token_id, *ids] if ids else []

    def _write(self, reading: _Reading, states: torch.Tensor, room: list[int]) -> list[tuple[list[int], float]]:
        """Each row's greedy tokens, and their mean log chance, which says nothing for a loop.

        `room` is how many tokens each may write.
        """
        settings, end = self.settings, self.settings.eos_token_id
        running, written, sums = list(range(len(states))), [list[int]() for _ in states], [0.0] * len(states)
        forbidden = torch.arange(self.decoder.config.vocab_size, device=states.device) > end
        forbidden[settings.suppress_tokens or []] = True
        while running:
            scores = reading.scores(states).masked_fill_(forbidden, -torch.inf)
            if not written[running[0]]:
                scores[:, settings.begin_suppress_tokens or []] = -torch.inf
            chances, ids = scores.log_softmax(1).max(1)
            going = []
            for place, (row, token, chance) in enumerate(zip(running, ids.tolist(), chances.tolist(), strict=True)):
                sums[row] += chance
                if token == end:
                    continue
                (tokens := written[row]).append(token)
                is_full = len(tokens) >= room[row]
                # A transcript that never ended is no right one, so two copies are taken for its loop.
                if repeats := looping(tokens, _LOOP_COPIES, _LOOP_TOKENS) or (is_full and looping(tokens, 2, 4)):
                    written[row], sums[row] = tokens[:-repeats], -math.inf
                elif not is_full:
                    going.append(place)
            if len(going) < len(running):
                kept = torch.tensor(going, dtype=torch.long, device=ids.device)
                running, ids = [running[place] for place in going], ids[kept]
                reading.keep(kept)
            if running:
                states = reading.read(ids[:, None])[:, 0]
        return [(tokens, total / (len(tokens) + 1)) for tokens, total in zip(written, sums, strict=True)]

    @torch.no_grad()
    def __call__(self, frames: Sequence[torch.Tensor], hot_words: Sequence[Sequence[str]]) -> list[str]:
        """A transcript for each chunk, from its frames with their silence, (frames, width), and its hot words."""
        if not frames:
            return []
        reading = _Reading(self.decoder, frames)
        starts, no_speech = self._first_look(reading)
        prompts = [self._earlier_text(terms) + start for terms, start in zip(hot_words, starts, strict=True)]
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, padding_side="left")
        states = reading.read(ids.to(self.decoder.device))
        # Whisper has room for about 15 tokens a second. A short chunk is allowed twice that.
        longest, whole = self.decoder.config.max_target_positions, self.decoder.config.max_source_positions
        sizes = zip(prompts, frames, strict=True)
        room = [min(longest - len(prompt), 2 * longest * len(chunk) // whole + 1) for prompt, chunk in sizes]
        written = self._write(reading, states[:, -1], room)
        hints = []
        for (tokens, sureness), prompt, chance in zip(written, prompts, no_speech, strict=True):
            text, earlier = (self._text(ids) for ids in (tokens, prompt))
            # In noise, Whisper may read its earlier text back, and be sure of it.
            is_doubtful = sureness < _SURE_LOG_CHANCE or text.strip(".,") in earlier
            hints.append("" if chance > _NO_SPEECH_CHANCE and is_doubtful else text)
        return hints

    def _text(self, ids: list[int]) -> str:
        words = [token for token in ids if token < self.settings.eos_token_id]
        return str(self.tokenizer.decode(words, clean_up_tokenization_spaces=False)).strip()

    def of_clips(
        self, frames: Sequence[torch.Tensor], chunk_counts: Sequence[int], hot_words: Sequence[Sequence[str]]
    ) -> list[str]:
        """The same for whole clips. `frames` is the chunks of all of them in turn."""
        each = [terms for terms, count in zip(hot_words, chunk_counts, strict=True) for _ in range(count)]
        texts = iter(self(frames, each))
        return [" ".join(filter(None, [next(texts) for _ in range(count)])) for count in chunk_counts]
