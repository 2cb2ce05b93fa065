"""Builds a small qwen2_audio or voxtral model from Whisper's encoder and an LLM, with a new projector.

    python scripts/assemble_audio_llm.py qwen2_audio FOLDER

It understands no speech until it is trained. It serves to try fine-tuning on a laptop, and to time trainers on one
model. It also runs on transformers 4.48, which ms-swift needs for qwen2_audio.
"""

import argparse
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

_QWEN_MARKERS = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
_VOXTRAL_MARKERS = ["<s>", "</s>", "[INST]", "[/INST]", "[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]"]
_ENCODER_KEYS = ("num_mel_bins", "d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim")


def assemble(family: str, encoder_id: str, llm_id: str, folder: str) -> None:
    torch.manual_seed(0)
    whisper, llm = (
        transformers.WhisperModel.from_pretrained(encoder_id),
        transformers.AutoModelForCausalLM.from_pretrained(llm_id),
    )
    tokenizer, extractor = (
        transformers.AutoTokenizer.from_pretrained(llm_id),
        transformers.AutoFeatureExtractor.from_pretrained(encoder_id),
    )
    tokenizer.add_tokens(_QWEN_MARKERS if family == "qwen2_audio" else _VOXTRAL_MARKERS, special_tokens=True)
    tokenizer.chat_template = None
    llm.float().resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    weights = {f"language_model.{name}": weight.clone() for name, weight in llm.state_dict().items()}
    weights |= {f"audio_tower.{name}": weight for name, weight in whisper.encoder.state_dict().items()}
    text = llm.config.to_dict() | {"tie_word_embeddings": False}
    audio, width = {key: getattr(whisper.config, key) for key in _ENCODER_KEYS}, llm.config.hidden_size
    parts: dict[str, Any] = {"audio_config": audio, "text_config": text, "tie_word_embeddings": False}
    if family == "qwen2_audio":
        config = transformers.Qwen2AudioConfig(
            **parts, audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"), ignore_index=-100
        )
        projector = torch.nn.ModuleDict({"linear": torch.nn.Linear(audio["d_model"], width)})
        transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)
    else:
        text["eos_token_id"] = tokenizer.convert_tokens_to_ids("</s>")
        config = transformers.VoxtralConfig(**parts, audio_token_id=tokenizer.convert_tokens_to_ids("[AUDIO]"))
        sizes = {"linear_1": audio["encoder_ffn_dim"], "linear_2": width}
        projector = torch.nn.ModuleDict(
            {name: torch.nn.Linear(size, width, bias=False) for name, size in sizes.items()}
        )
        for part in (tokenizer, extractor):
            part.save_pretrained(folder)
    weights |= {f"multi_modal_projector.{name}": weight for name, weight in projector.state_dict().items()}
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    config.save_pretrained(folder)
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["qwen2_audio", "voxtral"])
    parser.add_argument("folder")
    parser.add_argument("--encoder", default="openai/whisper-tiny")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    assemble(given.family, given.encoder, given.llm, given.folder)
