"""Turns chat text and audio into the model's inputs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import cached_file

from ultravox.model.audio.waveforms import SAMPLE_RATE, as_clips, to_waveform
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, check_placeholders
from ultravox.model.chat.reply_reading import ReplyReader
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.network.config import ACCESS_OPTIONS, AUTO_MAP, UltravoxConfig, hub_options_of
from ultravox.model.weights.model_files import hub_revision
from ultravox.model.weights.wandb_artifacts import local_source


def load_tokenizer(source: str, text_config: Any, **hub_options: Any) -> Any:
    try:
        # The LLM's config keeps transformers from reading ours and asking to run its code.
        return transformers.AutoTokenizer.from_pretrained(
            source, config=text_config, trust_remote_code=False, **hub_options
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load a tokenizer from '{source}': {first_line(error)}") from error


def _models_tokenizer(source: str, config: UltravoxConfig, **hub_options: Any) -> Any:
    if not config.audio_llm:
        return load_tokenizer(source, config.text_config, **hub_options)
    # Where mistral-common is installed, Voxtral's would be a class that takes no chat template.
    return load_tokenizer(source, config.whole_config, mistral_format=False, **hub_options)


class UltravoxProcessor(transformers.ProcessorMixin):
    """Replaces each `<|audio|>` in chat text with as many placeholders as its clip has tokens."""

    def __init__(self, audio_processor: Any, tokenizer: Any, config: UltravoxConfig) -> None:
        self.audio_processor = audio_processor
        self.tokenizer = tokenizer
        self.config = config
        self.chat_template = tokenizer.chat_template
        markup = config.encoder.markup(tokenizer) if config.audio_llm else None
        self.chat = ChatText(tokenizer, config.chat_template_kwargs, markup)
        self.replies = ReplyReader(self.chat)
        # Any token will do, as the audio overwrites its embedding. vLLM sets its own.
        self.audio_token_replacement = tokenizer.eos_token

    def __repr__(self) -> str:
        return f"UltravoxProcessor({type(self.audio_processor).__name__}, {type(self.tokenizer).__name__})"

    @classmethod
    def from_config(cls, config: UltravoxConfig, **access: Any) -> "UltravoxProcessor":
        """The processor of a new model, from its backbones."""
        revision = hub_revision(config.text_model_revision)
        tokenizer = _models_tokenizer(source := str(config.text_model_id), config, revision=revision, **access)
        if config.audio_llm:
            published = transformers.ProcessorMixin.get_processor_dict(source, revision=revision, **access)[0]
            template = config.encoder.chat_template(published.get("chat_template"))
            tokenizer.chat_template = template or tokenizer.chat_template
            # Voxtral's tekken.json does not say which token that is.
            tokenizer.eos_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(
                config.text_config.eos_token_id
            )
        return cls(config.encoder.extractor(**access), tokenizer, config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "UltravoxProcessor":
        source, hub_options = local_source(str(pretrained_model_name_or_path)), hub_options_of(kwargs)
        config, access = UltravoxConfig.read(source, **hub_options), hub_options_of(kwargs, ACCESS_OPTIONS)

        def holds(name: str) -> bool:
            return bool(cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options))

        if config.is_published_audio_llm or (not holds("tokenizer_config.json") and config.text_model_id):
            return cls.from_config(config, **access)
        if config.format_version and holds("preprocessor_config.json"):
            stored = cached_file(source, "preprocessor_config.json", **hub_options)
            settings = json.loads(Path(str(stored)).read_bytes())
            extractor = getattr(transformers, settings["feature_extractor_type"]).from_dict(settings)
        else:
            extractor = config.encoder.extractor(**access)
        return cls(extractor, _models_tokenizer(source, config, **hub_options), config)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.tokenizer.save_pretrained(save_directory)
        self.audio_processor.save_pretrained(save_directory)
        pointer = {"processor_class": "UltravoxProcessor", "auto_map": {"AutoProcessor": AUTO_MAP["AutoProcessor"]}}
        (Path(save_directory) / "processor_config.json").write_text(json.dumps(pointer, indent=2) + "\n")
        if not (Path(save_directory) / "config.json").exists():
            self.config.save_pretrained(save_directory)

    def features(self, waveform: np.ndarray) -> list[torch.Tensor]:
        """One 16 kHz clip as the encoder's inputs: (channels, time) for each chunk."""
        return self.config.encoder.features(self.audio_processor, waveform)

    def estimated_tokens(self, waveforms: Sequence[np.ndarray]) -> int:
        """About what the clips take in a prompt, without computing their features."""
        return int(sum(self.config.estimated_tokens(len(clip) / SAMPLE_RATE) for clip in waveforms))

    def token_count(self, chunk: torch.Tensor) -> int:
        frames = self.config.encoder.frame_count(chunk.shape[1]) - self.config.silent_frames
        return -(-frames // self.config.stack_factor)

    def __call__(
        self,
        text: str | Sequence[str],
        audios: Any = None,
        sampling_rate: int | None = None,
        audio: Any = None,
        include_audio_num_chunks: bool = False,
        return_tensors: str | None = "pt",
        max_length: int | None = None,
        truncation: bool = False,
        add_special_tokens: bool = False,
        padding: bool = True,
    ) -> transformers.BatchFeature:
        """Tokenize one chat text, or several padded on the left, with the clips of all of them in order.

        `audio` and `audios` each take a clip or a list. A clip is a path, a file's bytes, or samples at
        `sampling_rate`. Text past `max_length` is cut if `truncation` is set, but never a clip.
        """
        if return_tensors not in ("pt", None) or add_special_tokens or not padding:
            raise InputError("The processor returns padded torch tensors, and adds no special tokens to chat text.")
        texts = [text] if isinstance(text, str) else list(text)
        given = [clip for one in (audio, audios) if one is not None for clip in as_clips(one)]
        check_placeholders(sum(row.count(AUDIO_PLACEHOLDER) for row in texts), len(given))
        clips = [self.features(to_waveform(clip, sampling_rate)) for clip in given]
        filler = self.tokenizer.convert_tokens_to_ids(self.audio_token_replacement)
        pending = iter(clips)
        rows, starts = [], []
        for row in texts:
            ids, *pieces = self.chat.encode_around_audio(row)
            row_starts, audio_end = [], 0
            for piece in pieces:
                for chunk in next(pending):
                    row_starts.append(len(ids))
                    ids += [filler] * self.token_count(chunk)
                audio_end = len(ids)
                ids += piece
            if max_length is not None and truncation and audio_end > max_length:
                raise InputError(f"max_length {max_length} would cut a clip, which ends at token {audio_end}.")
            rows.append(torch.tensor(ids[:max_length] if truncation else ids, dtype=torch.long))
            starts.append(row_starts)
        input_ids = pad_sequence(rows, True, self.tokenizer.eos_token_id, padding_side="left")
        inputs = {
            "input_ids": input_ids,
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left"),
        }
        if chunks := [chunk for clip in clips for chunk in clip]:
            shifts = [input_ids.shape[1] - len(row) for row in rows]
            inputs |= {
                "audio_values": pad_sequence([chunk.T for chunk in chunks], batch_first=True).transpose(1, 2),
                "audio_lens": torch.tensor([chunk.shape[1] for chunk in chunks]),
                "audio_token_len": torch.tensor([self.token_count(chunk) for chunk in chunks]),
                "audio_token_start_idx": torch.tensor(
                    [start + shift for row, shift in zip(starts, shifts, strict=True) for start in row]
                ),
                "audio_batch_size": torch.tensor([len(row) for row in starts]),
            }
            if include_audio_num_chunks:
                inputs["audio_num_chunks"] = torch.tensor([len(clip) for clip in clips])
        return transformers.BatchFeature(inputs)
