"""Random weights in published shapes, and random clips of LibriSpeech's lengths."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ultravox.data.settings import DISTILLATION
from ultravox.data.tokenization import AUDIO_ID, END_OF_TURN, LOSS, TokenizedChat, TokenSequence
from ultravox.engine.forward.audio_packing import HOP, AudioChunk, AudioPacker
from ultravox.engine.forward.packed_encoder import log_mels
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.backbones import backbones_of
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.quantized_layers import NF4, packed_layer
from ultravox.training.batching.batches import Example
from ultravox.training.objectives.alignment import ClipTarget

# The deciles of clip length in a sample of LibriSpeech's training clips, in seconds.
LIBRISPEECH_DECILES = [2.0, 6.2, 9.9, 12.2, 13.2, 13.9, 14.4, 14.9, 15.3, 15.7, 17.3]
TOKENS_PER_SECOND = 3.0
# Llama 3.1's template and the default prompt, before and after the clip.
_TOKENS_BEFORE, _TOKENS_AFTER = 41, 5
# About as many different tokens as a few hours of transcripts have.
SPOKEN_TOKENS = 6000


@dataclass
class SyntheticSettings:
    """`text_config` and `audio_config` are the contents of the backbones' config.json.

    `job` is train, warm_start or generate. With `qlora_rank`, the LLM is held in NF4, with LoRA on q, k and v.
    """

    text_config: dict[str, Any] = field(default_factory=dict)
    audio_config: dict[str, Any] = field(default_factory=dict)
    job: str = "train"
    projector_hidden_size: int = 4096
    loss_function: str = DISTILLATION
    qlora_rank: int = 0
    data_type: str = "auto"
    device: str = "auto"
    rows: int = 320
    num_epochs: int = 2
    batch_size: int = 16
    max_batch_tokens: int | None = None
    eval_max_tokens: int = 48
    lr: float = 2e-4
    num_workers: int = 4
    cache: bool = True
    torch_compile: bool = False


def random_model(settings: SyntheticSettings, device: torch.device, dtype: torch.dtype) -> UltravoxModel:
    shapes = {"text_config": settings.text_config, "audio_config": settings.audio_config}
    config = UltravoxConfig(**shapes, hidden_size=settings.projector_hidden_size, projector_ln_mid=True, dtype=dtype)
    torch.manual_seed(0)
    with device:
        encoder, llm = (backbone.build(dtype) for backbone in backbones_of(config))
        if settings.qlora_rank:
            config.text_model_lora_config = {"r": settings.qlora_rank, "target_modules": ["q_proj", "k_proj", "v_proj"]}
            for name in list(quantized_linears(llm)):
                linear = llm.get_submodule(name)
                layer = packed_layer(linear, {"mode": NF4, "group_size": 64})
                llm.set_submodule(name, layer.adopt(layer.read(linear.state_dict(prefix="."), "", slice(None), device)))
        model = UltravoxModel(config, encoder, llm)
    model.compute_dtype = dtype
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    return model


@dataclass(frozen=True)
class RandomRows:
    config: UltravoxConfig
    packer: AudioPacker
    distil: bool
    aligned: bool = False

    def example(self, index: int, with_audio: bool = True) -> Example:
        rng, vocabulary = np.random.default_rng(index), int(self.config.vocab_size or 1)
        seconds = float(np.interp(rng.uniform(0, 10), range(11), LIBRISPEECH_DECILES))
        said = rng.integers(1, min(vocabulary, SPOKEN_TOKENS), size=round(seconds * TOKENS_PER_SECOND))
        prompt = np.arange(_TOKENS_BEFORE + _TOKENS_AFTER) % vocabulary
        ids = np.concatenate([np.insert(prompt, _TOKENS_BEFORE, AUDIO_ID), said, [0]])
        marks = np.zeros(len(ids), np.int8)
        marks[-len(said) - 1 :], marks[-1] = LOSS, END_OF_TURN
        chat, columns = TokenizedChat(TokenSequence(ids, marks), [said.tolist()], False), round(seconds * 100)
        chunks = self.packer.chunks_of_samples(rng.random(columns * HOP, np.float32) - 0.5) if with_audio else []
        if chunks and not self.packer.leaves_mels:  # of the same noise, so that every path has the same loss
            samples: Any = chunks[0].samples
            mel_bins = self.config.audio_config.num_mel_bins
            chunks = [AudioChunk(log_mels(samples, torch.ones(columns, dtype=torch.long), mel_bins))]
        tokens = -(-columns // (2 * self.config.stack_factor))
        targets = [ClipTarget(0, tokens, said)] if self.aligned else []
        teacher = chat.with_transcripts() if self.distil else None
        return Example(chat.with_clips([[AUDIO_ID] * tokens]), chunks, seconds, teacher, targets=targets)

    def prompts(self, indices: list[int]) -> dict[str, torch.Tensor]:
        """The rows up to their replies, as the processor would give them."""
        examples = [self.example(index) for index in indices]
        rows = [torch.from_numpy(one.student.ids[: one.student.targets[0]]) for one in examples]
        mels: list[Any] = [one.chunks[0].features for one in examples]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -2, padding_side="left")
        return {
            "input_ids": ids.clamp(min=0),
            "attention_mask": (ids != -2).long(),
            "audio_values": torch.nn.utils.rnn.pad_sequence([one.T for one in mels], True).transpose(1, 2),
            "audio_lens": torch.tensor([one.shape[1] for one in mels]),
            "audio_token_len": (ids == AUDIO_ID).sum(1),
            "audio_token_start_idx": (ids == AUDIO_ID).int().argmax(1),
            "audio_batch_size": torch.ones(len(rows), dtype=torch.long),
        }
