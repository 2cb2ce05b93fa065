"""Whisper's own decoder, writing the transcripts that a model reads as hints.

It is no part of the model's weights: it never trains, and is neither sharded nor saved. The stock `generate` takes only
frames padded to 30 s, with one prompt for the whole batch, so the stock layers are driven from here.
"""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.modeling_whisper import WhisperDecoder, WhisperDecoderLayer
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ultravox.model.input_errors import InputError, first_line
from ultravox.model.listening.hint_config import Cue, HintConfig
from ultravox.model.listening.hint_rescorer import Rescorer
from ultravox.model.listening.hint_search import Search, Written
from ultravox.model.network.attention_kernels import without_cudnn_attention
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.model_files import check_revision, hub_revision

# A clip has no speech if Whisper says so, and is unsure of the words that it wrote. Its own limits, 0.6 and -1, are for
# 30 s: on short clips whisper-base gives noise 0.36 to 0.77, and speech in loud noise under 0.15.
_NO_SPEECH_CHANCE, _SURE_LOG_CHANCE = 0.3, -0.7
# Some Whispers, such as large-v3-turbo, never say so: their chance of it stays below this. In noise they are unsure of
# the language, too.
_NEVER_NO_SPEECH, _UNSURE_LANGUAGE_CHANCE = 1e-6, 0.35
# A rival transcript is about as long as the greedy one, and Whisper finds it nearly as likely as the best.
_RIVAL_CHARACTERS, _RIVAL_LOG_CHANCE = 10, 3.0
# In choosing among them, beside Whisper's log chance. The method is in docs/hints.md.
_TOKEN_BONUS, _RESCORER_WEIGHT = 0.5, 0.3
_EARLIER = "<|startofprev|>"
# An export runs on transformers before 5.24 too, which has the older name, and would swallow the newer.
_CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(WhisperDecoderLayer.forward).parameters else "past_key_values"


class _DecoderAlone(WhisperDecoder):
    _keys_to_ignore_on_load_unexpected = [r"encoder\.", "proj_out"]  # noqa: RUF012


def _check_languages(settings: Any, languages: Sequence[str], owner: str) -> None:
    known = settings.lang_to_id if getattr(settings, "is_multilingual", False) else ["<|en|>"]
    if unknown := [language for language in languages if f"<|{language}|>" not in known]:
        raise InputError(f"{owner} does not know '{unknown[0]}'. Give a code such as en.")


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
    if isinstance(settings.eos_token_id, list):
        settings.eos_token_id = min(settings.eos_token_id)  # the control tokens come after it
    # A tuned Whisper may name its language, as a code, a token or in English. transformers then detects none.
    tuned = getattr(settings, "language", None)
    tuned = tuned.lower().strip("<|>") if isinstance(tuned, str) else None
    settings.language = language or TO_LANGUAGE_CODE.get(tuned, tuned)
    _check_languages(settings, [settings.language] if settings.language else [], f"hint_config.language: '{source}'")
    return settings


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (~allowed).to(dtype) * torch.finfo(dtype).min


class _Reading:
    """The decoder's way through one batch of chunks. Rows are padded on the left.

    A chunk's beams pose as tokens of one row, in which each sees its own forebears. So they share the frames' keys, and
    the cache is never reordered.
    """

    def __init__(self, decoder: Any, frames: Sequence[torch.Tensor]) -> None:
        self.decoder = decoder
        self.frames = pad_sequence([chunk.to(decoder.device, decoder.dtype) for chunk in frames], batch_first=True)
        heard = pad_sequence([self.frames.new_ones(len(chunk), dtype=torch.bool) for chunk in frames], batch_first=True)
        self.frame_mask = _additive(heard, decoder.dtype)[:, None, None]
        self.cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        self.seen = heard[:, None, :0]  # (rows, beams, columns)

    def restart(self) -> None:
        """Forget the tokens, and keep the frames' keys and values."""
        self.cache.self_attention_cache, self.seen = transformers.DynamicCache(), self.seen[:, :1, :0]

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        # Once their keys are cached, the frames are only asked for their presence.
        self.frames, self.frame_mask, self.seen = self.frames[rows, :1], self.frame_mask[rows], self.seen[rows]

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows' prompts, in which an id of -1 is padding: (rows, tokens) -> (rows, tokens, width)."""
        self.seen = (ids >= 0)[:, None]
        return self._run(ids, self.seen.expand(-1, ids.shape[1], -1).tril())

    def branch(self, ids: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
        """One token for each beam, which follows one of the last call's: (rows, beams) -> (rows, beams, width)."""
        own = torch.eye(ids.shape[1], dtype=torch.bool, device=ids.device).expand(len(ids), -1, -1)
        self.seen = torch.cat([self.seen.take_along_dim(parents[..., None], 1), own], 2)
        return self._run(ids, self.seen)

    def _run(self, ids: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        decoder, cache = self.decoder, {_CACHE_ARGUMENT: self.cache}
        mask = _additive(seen, decoder.dtype)[:, None]
        positions = (seen.sum(2) - 1).clamp(0, decoder.config.max_target_positions - 1)
        hidden = decoder.embed_tokens(ids.clamp(min=0)) + decoder.embed_positions.weight[positions]
        for layer in decoder.layers:
            hidden = layer(hidden, mask, self.frames, encoder_attention_mask=self.frame_mask, **cache)
        return decoder.layer_norm(hidden)

    def scores(self, states: torch.Tensor) -> torch.Tensor:
        # With so few rows, a CPU is a third faster this way round.
        return (self.decoder.embed_tokens.weight @ states.T).T.float().contiguous()


class HintDecoder:
    def __init__(
        self, hints: HintConfig, audio_config: Any, device: torch.device, dtype: torch.dtype, **access: Any
    ) -> None:
        source, revision = hints.model, hints.revision
        self.context, self.beams = hints.context or "", hints.beams
        self.rescorer = Rescorer(hints, device, dtype, **access) if hints.rescorer else None
        check_revision(source, "audio_model", revision)
        self.settings = read_whisper_settings(source, revision, hints.language, **access)
        self._whisper = Backbone("audio_tower", "audio_model", audio_config, source, revision)
        self._options = {"device_map": {"": device}, **access}
        hub = {"revision": hub_revision(revision) or "main", "config": self._whisper.quiet_config()}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **hub, **access)
        decoder, report = _DecoderAlone.from_pretrained(
            source,
            dtype=dtype,
            key_mapping={r"^(?:model\.)?decoder\.": ""},
            output_loading_info=True,
            use_kernels=False,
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

    @property
    def languages(self) -> list[str]:
        known = [token.strip("<|>") for token in getattr(self.settings, "lang_to_id", None) or ["en"]]
        return [self.settings.language] if self.settings.language else known

    def check(self, cue: Cue) -> None:
        _check_languages(self.settings, cue.languages, "This model's Whisper")

    def _first_look(self, reading: _Reading, cues: Sequence[Cue]) -> list[tuple[list[int], float, float]]:
        """Each chunk's first control tokens, its chance of no speech, and that of its likeliest language.

        All are judged with no earlier text, which would make Whisper expect speech.
        """
        settings, rows, device = self.settings, len(reading.frames), self.decoder.device
        first, last = settings.decoder_start_token_id, settings.no_timestamps_token_id
        scores = reading.scores(reading.read(torch.full((rows, 1), first, device=device))[:, 0])
        reading.restart()
        looks = []
        for cue, chances in zip(cues, scores.softmax(1).cpu(), strict=True):
            start, language_chance = [first, last], 1.0
            if getattr(settings, "is_multilingual", False):
                known, codes = list(settings.lang_to_id.values()), cue.languages or filter(None, [settings.language])
                ids = [settings.lang_to_id[f"<|{code}|>"] for code in codes] or known
                start[1:1] = ids[chances[ids].argmax()], settings.task_to_id["transcribe"]
                language_chance = chances[known].max().item()
            looks.append((start, chances[last - 1].item(), language_chance))
        return looks

    def _earlier_text(self, cue: Cue) -> list[int]:
        """Whisper takes the context and the terms for what was said before, and so spells words the same way."""
        context, said, terms = (
            self.tokenizer.encode(text and f" {text}", add_special_tokens=False, split_special_tokens=True)
            for text in (self.context, cue.context, ", ".join(cue.hot_words) + "." if cue.hot_words else "")
        )
        room = self.decoder.config.max_target_positions // 2 - 1
        terms = said[max(len(said) + len(terms) - room, 0) :] + terms[:room]  # what was said last matters most
        ids = context[: room - len(terms)] + terms
        opening = getattr(self.settings, "prev_sot_token_id", None) or self.tokenizer.convert_tokens_to_ids(_EARLIER)
        return [opening, *ids] if ids else []

    def _search(self, reading: _Reading, states: torch.Tensor, room: list[int]) -> list[Search]:
        """`states` is (rows, 1, width), and `room` is how many tokens each row may write."""
        settings, end, device = self.settings, self.settings.eos_token_id, states.device
        running = searches = [Search(self.beams, own, end) for own in room]
        forbidden = torch.zeros(self.decoder.config.vocab_size, device=device)
        forbidden[end + 1 :] = forbidden[settings.suppress_tokens or []] = -torch.inf
        for length in itertools.count():
            scores = reading.scores(states.flatten(0, 1)).add_(forbidden)
            if not length:
                scores[:, settings.begin_suppress_tokens or []] = -torch.inf
            likeliest = scores.log_softmax(1).unflatten(0, states.shape[:2]).topk(self.beams)
            rows = zip(running, likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
            parents = [search.advance(tokens, chances) for search, tokens, chances in rows]
            if not (going := [place for place, own in enumerate(parents) if own]):
                break
            if len(going) < len(running):
                running, parents = [running[place] for place in going], [parents[place] for place in going]
                reading.keep(torch.tensor(going, device=device))
            ids = [[written.tokens[-1] for written in search.running] for search in running]
            filled = ([own + [0] * (self.beams - len(own)) for own in each] for each in (ids, parents))
            states = reading.branch(*(torch.tensor(each, device=device) for each in filled))
        return searches

    def _best(self, greedy: Written, rivals: list[Written], earlier: str) -> str:
        length, scores = len(self._text(greedy.tokens)), dict[str, float]()
        for written in sorted([greedy, *rivals], key=lambda written: -written.log_chance):
            if abs(len(text := self._text(written.tokens)) - length) <= _RIVAL_CHARACTERS:
                scores.setdefault(text, written.log_chance + _TOKEN_BONUS * len(written.tokens))
        texts = [text for text in scores if scores[text] >= max(scores.values()) - _RIVAL_LOG_CHANCE][: self.beams]
        for text, chance in (
            zip(texts, self.rescorer(earlier, texts), strict=True) if self.rescorer and texts[1:] else ()
        ):
            scores[text] += _RESCORER_WEIGHT * chance
        return max(texts, key=scores.__getitem__)

    @torch.no_grad()
    @without_cudnn_attention()
    def __call__(self, frames: Sequence[torch.Tensor], cues: Sequence[Cue]) -> list[str]:
        """A transcript for each chunk, from its frames with their silence, (frames, width), and its cue."""
        if not frames:
            return []
        reading = _Reading(self.decoder, frames)
        looks = self._first_look(reading, cues)
        prompts = [self._earlier_text(cue) + start for cue, (start, _, _) in zip(cues, looks, strict=True)]
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, padding_side="left")
        states = reading.read(ids.to(self.decoder.device))
        # Whisper has room for about 15 tokens a second. A short chunk is allowed twice that.
        longest, whole = self.decoder.config.max_target_positions, self.decoder.config.max_source_positions
        sizes = zip(prompts, frames, strict=True)
        room = [min(longest - len(prompt), 2 * longest * len(chunk) // whole + 1) for prompt, chunk in sizes]
        hints = []
        searches = self._search(reading, states[:, -1:], room)
        for search, prompt, (_, no_speech, language_chance) in zip(searches, prompts, looks, strict=True):
            greedy: Any = search.greedy
            text, earlier = (self._text(ids) for ids in (greedy.tokens, prompt))
            # In noise, Whisper may read its earlier text back, and be sure of it.
            is_doubtful = greedy.log_chance / (len(greedy.tokens) + 1) < _SURE_LOG_CHANCE or text.strip(".,") in earlier
            # A Whisper that never says so loops on short speech, and not on noise.
            is_lost = no_speech < _NEVER_NO_SPEECH and language_chance < _UNSURE_LANGUAGE_CHANCE
            is_empty = is_doubtful and (no_speech > _NO_SPEECH_CHANCE or (is_lost and greedy.log_chance > -torch.inf))
            hints.append("" if is_empty else self._best(greedy, search.rivals, earlier))
        return hints

    def _text(self, ids: list[int]) -> str:
        words = [token for token in ids if token < self.settings.eos_token_id]
        return str(self.tokenizer.decode(words, clean_up_tokenization_spaces=False)).strip()

    def of_clips(self, clips: Sequence[list[torch.Tensor]], cues: Sequence[Cue]) -> list[str]:
        """The same for whole clips, each given as the frames of its chunks."""
        each = [cue for cue, clip in zip(cues, clips, strict=True) for _ in clip]
        texts = iter(self([chunk for clip in clips for chunk in clip], each))
        return [" ".join(filter(None, [next(texts) for _ in clip])) for clip in clips]
