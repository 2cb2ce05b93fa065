"""Tiny backbones, saved as real model folders. All but the whole Whisper are random."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["yes", "no", "go", "stop", "left", "right", "up", "down", "one", "two"]

_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 2.0}
_SHARED_KEYS |= {"sliding_window": 5, "layer_types": 2 * _ALTERNATING["layer_types"]}
_PER_LAYER = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 330}
_GEMMA4 = {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SCALED_BY_POSITION = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, "llama_4_scaling_beta": 0.5}
_SCALED_BY_POSITION |= {"original_max_position_embeddings": 8}
# Windows are shorter than the prompt, and soft caps low enough to matter.
LLM_OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 2.0,
    },
    "gemma3": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},  # with a vision tower
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "cohere": {"logit_scale": 0.5},
    "gpt_neox": {"hidden_dropout": 0.5},  # not in the packed table
    "gemma3n_text": _SHARED_KEYS | _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS | _PER_LAYER | _GEMMA4,
    "gemma4_unified_text": _SHARED_KEYS | _GEMMA4,
    "ministral": _ALTERNATING,
    "ministral3": {"sliding_window": 5, "rope_parameters": _SCALED_BY_POSITION},
    "cohere2": _ALTERNATING | {"logit_scale": 0.5},
    "phi3": {"sliding_window": 5, "resid_pdrop": 0.5},
    "smollm3": _ALTERNATING | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "olmo2": {},
    "olmo3": _ALTERNATING,
    "glm4": {},
    "glm4_moe": {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
LONG = bool(os.environ.get("ULTRAVOX_TEST_LONG"))
# Whole runs are slow, so by default they take one family of each kind. test_families.py checks them all.
_KINDS = ["llama", "qwen2", "mixtral", "gemma2", "gemma3", "gemma3n_text", "gemma4_text", "phi3", "gpt_neox"]
FAMILIES_TO_RUN = list(LLM_OPTIONS) if LONG else _KINDS
_WAV2VEC2 = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.5,
}
_WHISPER = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "init_std": 0.2}
_WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "dropout": 0.5}
_CONFORMER = {key: _WAV2VEC2[key] for key in list(_WAV2VEC2)[:4]} | {
    "subsampling_conv_channels": 4,
    "initializer_range": 0.2,
}
_MOONSHINE = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "encoder_num_hidden_layers": 2,
    "decoder_num_hidden_layers": 1,
}
_MOONSHINE |= {
    "encoder_num_attention_heads": 2,
    "decoder_num_attention_heads": 2,
    "vocab_size": 8,
    "initializer_range": 0.2,
}
ENCODERS = {
    "whisper": ("whisper", _WHISPER),
    "whisper128": ("whisper", _WHISPER | {"num_mel_bins": 128}),
    "wav2vec2": ("wav2vec2", _WAV2VEC2),
    "wav2vec2-large": ("wav2vec2", _WAV2VEC2 | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    "hubert": ("hubert", _WAV2VEC2),
    "wavlm": ("wavlm", _WAV2VEC2),
    "unispeech": ("unispeech", _WAV2VEC2),
    "unispeech-sat": ("unispeech-sat", _WAV2VEC2),
    "data2vec-audio": ("data2vec-audio", _WAV2VEC2),
    "wav2vec2-conformer": ("wav2vec2-conformer", _WAV2VEC2),
    "wav2vec2-bert": ("wav2vec2-bert", {key: _WAV2VEC2[key] for key in list(_WAV2VEC2)[:4]}),
    "parakeet": ("parakeet_ctc", {"encoder_config": _CONFORMER, "vocab_size": 12, "pad_token_id": 11}),
    "moonshine": ("moonshine", _MOONSHINE),
}


@functools.cache
def tokenizer():
    core = tokenizers.ByteLevelBPETokenizer()
    corpus = [" ".join(WORDS), "Write down exactly what is said, and nothing else: user assistant system"] * 3
    core.train_from_iterator(
        corpus, 330, special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"], show_progress=False
    )
    # As in many LLMs, the pad token is the end of turn.
    specials = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "bos_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, chat_template=CHAT_TEMPLATE, **specials
    )


def _folder(name):
    return Path(os.environ["ULTRAVOX_TINY_MODELS"]) / name


def save_llm(folder, family="llama", seed=0, dtype=torch.float32, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, "max_position_embeddings": 2048}
    tokens = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    keys = sizes | tokens | LLM_OPTIONS.get(family, {}) | options
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        keys = {"text_config": keys, "vision_config": vision | {"image_size": 16, "patch_size": 8}}
        keys |= {"mm_tokens_per_image": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **keys)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    # Sampling defaults, as instruct models have them, which must never apply unasked.
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    for name, weight in model.named_parameters():
        # Zero biases would hide ones that are dropped, and Gemma 3n's zero scale would hide its per-layer embeddings.
        if name.endswith(("bias", "correct_output_scale")):
            torch.nn.init.normal_(weight, std=0.2)
    for name, stored in model.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4's, which a loader of parameters alone would leave at 1
            stored.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def llm(family="llama"):
    folder = _folder(family)
    return str(folder) if folder.exists() else save_llm(folder, family)


def wide_teacher():
    """Of another family and width than the others, with a padded table for the same vocabulary."""
    folder, sizes = _folder("wide"), {"hidden_size": 48, "vocab_size": len(tokenizer()) + 6}
    return str(folder) if folder.exists() else save_llm(folder, "gemma2", seed=1, **sizes)


def _ctc_tokenizer():
    vocab = {token: place for place, token in enumerate(["<unk>", *WORDS, "<pad>"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    return transformers.ParakeetTokenizer(tokenizer_object=core, unk_token="<unk>", pad_token="<pad>")


def encoder(name="whisper"):
    folder = _folder(name)
    if not folder.exists():
        model_type, options = ENCODERS[name]
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **options))
        for key, weight in model.named_parameters():
            if key.endswith("bias"):  # zero biases would hide padding that leaks
                torch.nn.init.normal_(weight, std=0.2)
        for key, stored in model.named_buffers():
            if key.endswith("running_var"):
                stored.uniform_(0.5, 1.5)
        if model_type == "parakeet_ctc":  # so that its frames, and not their biases, choose the tokens
            for key, weight in model.named_parameters():
                torch.nn.init.normal_(weight, float("norm" in key and "weight" in key), 0.05 if "bias" in key else 0.3)
            _ctc_tokenizer().save_pretrained(folder)
        model.save_pretrained(folder)
        extractors = {"whisper": "Whisper", "parakeet_ctc": "Parakeet", "wav2vec2-bert": "SeamlessM4T"}
        getattr(transformers, extractors.get(model_type, "Wav2Vec2") + "FeatureExtractor")().save_pretrained(folder)
    return str(folder)


_WHISPER_CONTROLS = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm"]
_WHISPER_CONTROLS += ["startofprev", "nospeech", "notimestamps"]
# What the whole Whisper has learnt to hear.
PHRASES = ["up", "down two", "left right one", "yes no go stop"]


def _whisper_tokenizer():
    """As in Whisper's own, the control tokens come last, and in this order."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([f" {word}" for word in WORDS] * 3, 300, show_progress=False)
    model = json.loads(core.to_str())["model"]
    controls = [f"<|{name}|>" for name in _WHISPER_CONTROLS]
    vocab = model["vocab"] | {token: len(model["vocab"]) + place for place, token in enumerate(controls)}
    merges = list(map(tuple, model["merges"]))
    return transformers.WhisperTokenizer(vocab=vocab, merges=merges, extra_special_tokens=controls[1:])


@torch.no_grad()
def _unpadded_frames(encoder, samples):
    """Whisper's own forward takes only 30 s."""
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, padding=False, return_tensors="pt")
    hidden = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features.input_features)))).transpose(1, 2)
    hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
    for layer in encoder.layers:
        hidden = layer(hidden, None)
    return encoder.layer_norm(hidden)[0]


def _teach_phrases(model, words, ids):
    """Trains the decoder to write PHRASES after any earlier text, and to find no speech in noise."""
    from tests.recordings import noise, speech  # which imports this module

    clips = [*map(speech, PHRASES), noise(8000)]
    lengths = (36800, 140800)  # with a short silence after the clip, and with the default one
    padded = [[np.pad(clip, (0, length - len(clip))) for clip in clips] for length in lengths]
    frames = [torch.stack([_unpadded_frames(model.model.encoder, clip) for clip in own]) for own in padded]
    answers = [[ids["en"], ids["transcribe"], ids["notimestamps"], *words(text), ids["endoftext"]] for text in PHRASES]
    answers = pad_sequence(list(map(torch.tensor, [*answers, [ids["nospeech"]]])), True, -100)
    optimizer = torch.optim.Adam(model.model.decoder.parameters(), 0.01, fused=True)
    for step in range(240):
        earlier = [ids["startofprev"], *torch.randint(ids["endoftext"], (step % 11,)).tolist()] if step % 3 == 0 else []
        start = torch.tensor([*earlier, ids["startoftranscript"]]).expand(len(clips), -1)
        read = torch.cat([start, answers[:, :-1].clamp(min=0)], 1)
        logits = model(encoder_outputs=(frames[step % 2],), decoder_input_ids=read, use_cache=False).logits
        F.cross_entropy(logits[:, len(earlier) :].transpose(1, 2), answers).backward()
        optimizer.step()
        optimizer.zero_grad()


def whole_whisper():
    """With the decoder, tokenizer and generation config that hints need. It transcribes PHRASES, said in tones."""
    folder = _folder("whole-whisper")
    if folder.exists():
        return str(folder)
    own = _whisper_tokenizer()
    ids = {name: own.convert_tokens_to_ids(f"<|{name}|>") for name in _WHISPER_CONTROLS}
    tokens = {f"{name}_token_id": ids["endoftext"] for name in ("bos", "eos", "pad")}
    tokens |= {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [ids["endoftext"]]}
    sizes = {"vocab_size": len(own), "max_target_positions": 96, "decoder_ffn_dim": 32, "dropout": 0.0}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**_WHISPER | sizes | tokens))
    _teach_phrases(model, lambda text: own.encode(f" {text}", add_special_tokens=False), ids)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        prev_sot_token_id=ids["startofprev"],
        no_timestamps_token_id=ids["notimestamps"],
    )
    for part in (model, own, transformers.WhisperFeatureExtractor()):
        part.save_pretrained(folder)
    return str(folder)
