"""Tiny random audio LLMs of transformers' own classes, saved as their publishers save them, and their stock losses."""

import base64
import json
import os
import re
import types
from pathlib import Path

import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests import tiny_models
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox.model.audio.waveforms import to_waveform

# Granite Speech 3 is published with an adapter, and later ones without.
FAMILIES = ["qwen2_audio", "qwen3_asr", "voxtral", "glmasr", "granite_speech", "granite_speech-adapter", "gemma4"]
PROMPT = "Write down exactly what is said, and nothing else: <|audio|>"
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'CLIP' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3-ASR's own, it keeps the system's words, the clip and the reply, and drops the user's words.
_ONE_CLIP = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages if m.content is not string %}{% for part in m.content if part.type == "
    "'audio' %}<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}{% endfor %}<|im_end|>\n"
    "{% for m in messages if m.role == 'assistant' %}<|im_start|>assistant\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 2048, "eos_token_id": 2}
_WHISPERS = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "dropout": 0.5}
_PLAIN = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def _tokenizer(template=None, **markers):
    core = tokenizers.Tokenizer.from_str(tiny_models.tokenizer().backend_tokenizer.to_str())
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=markers, **ends
    )


def _text(kind, tokenizer, **options):
    return _SIZES | {"model_type": kind, "vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 0} | options


def _qwen2_audio(folder):
    words = _tokenizer(audio_token="<|AUDIO|>", audio_bos_token="<|audio_bos|>", audio_eos_token="<|audio_eos|>")
    transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), words).save_pretrained(folder)
    return {"audio_config": _WHISPERS, "text_config": _text("qwen2", words), "audio_token_index": words.audio_token_id}


def _qwen3_asr(folder):
    words = _tokenizer(audio_token="<|audio_pad|>", audio_bos_token="<|audio_start|>", audio_eos_token="<|audio_end|>")
    words.add_tokens(["<asr_text>"])
    transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), words, _ONE_CLIP).save_pretrained(folder)
    audio = _WHISPERS | {"output_dim": 32, "downsample_hidden_size": 4, "n_window_infer": 100}
    ids = {"audio_token_id": words.audio_token_id, "eos_token_id": 2, "pad_token_id": 0}
    return {"audio_config": audio, "text_config": _text("qwen3", words, tie_word_embeddings=True), **ids}


def _voxtral(folder):
    """Its only tokenizer is a tekken.json, with no chat template."""
    names = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 11: "<pad>", 17: "[SYSTEM_PROMPT]"}
    names |= {18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    others = ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"]
    names |= dict(enumerate(others, 5)) | {14: "[PREFIX]", 16: "[SUFFIX]", 19: "[TOOL_CONTENT]"}
    special = [{"rank": at, "token_str": names.get(at, f"<SPECIAL_{at}>"), "is_control": True} for at in range(36)]
    pieces = [bytes([byte]) for byte in range(256)] + [b"go", b"no", b"up", b" up"]
    vocab = [
        {"rank": at, "token_bytes": base64.b64encode(one).decode(), "token_str": None} for at, one in enumerate(pieces)
    ]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": len(pieces) + 36, "default_num_special_tokens": 36}
    audio = {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 30.0}
    audio["audio_encoding_config"] = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {"config": {"pattern": r" ?\p{L}+|\s+|.", "version": "v7", **sizes}, "vocab": vocab, "audio": audio}
    (folder / "tekken.json").write_text(json.dumps(tekken | {"special_tokens": special}))
    transformers.WhisperFeatureExtractor(128, processor_class="VoxtralProcessor").save_pretrained(folder)
    return {"audio_config": _PLAIN, "text_config": _text("llama", range(len(pieces) + 36)), "audio_token_id": 24}


def _glmasr(folder):
    template = _TURNS.replace("CLIP", "<|begin_of_audio|><|pad|><|end_of_audio|>")
    words = _tokenizer(audio_token="<|pad|>", boa_token="<|begin_of_audio|>", eoa_token="<|end_of_audio|>")
    transformers.GlmAsrProcessor(transformers.WhisperFeatureExtractor(128), words, template).save_pretrained(folder)
    ids = {"audio_token_id": words.audio_token_id, "tie_word_embeddings": False}
    return {"audio_config": _PLAIN, "text_config": _text("llama", words), **ids}


def _granite_speech(folder):
    words = _tokenizer(tiny_models.CHAT_TEMPLATE, audio_token="<|audio|>")
    transformers.GraniteSpeechProcessor(transformers.GraniteSpeechFeatureExtractor(), words).save_pretrained(folder)
    return {
        "encoder_config": {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "context_size": 20, "max_pos_emb": 32},
        "projector_config": _PLAIN | {"encoder_hidden_size": 16, "cross_attention_frequency": 1, "vocab_size": 8},
        "text_config": _text("granite", words, logits_scaling=3.0, embedding_multiplier=2.0),
        "audio_token_index": words.audio_token_id,
        "has_lora_adapter": False,
    }


def _gemma4(folder):
    words = _tokenizer(
        _TURNS.replace("CLIP", "<|audio|>"), audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>"
    )
    for part in (words, transformers.Gemma4AudioFeatureExtractor()):
        part.save_pretrained(folder)
    audio = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 24}
    text = tiny_models.LLM_OPTIONS["gemma4_text"] | {"vocab_size_per_layer_input": len(words)}
    return {
        "audio_config": audio | {"subsampling_conv_channels": [128, 2]},
        "vision_config": _PLAIN | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 4},
        "text_config": _text("gemma4_text", words, **text),
        "audio_token_id": words.audio_token_id,
    }


def stock_class(config):
    return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]


def published(name):
    """The folder of one of FAMILIES."""
    folder, kind = Path(os.environ["ULTRAVOX_TINY_MODELS"]) / f"whole-{name}", name.partition("-")[0]
    if folder.exists():
        return str(folder)
    folder.mkdir()
    config = transformers.AutoConfig.for_model(kind, **globals()[f"_{kind}"](folder))
    config.has_lora_adapter = name != kind
    torch.manual_seed(0)
    model = stock_class(config)(config)
    for key, weight in model.named_parameters():
        torch.nn.init.normal_(weight, 1.0 if weight.ndim == 1 and "norm" in key and "bias" not in key else 0.0, 0.15)
    for key, stored in model.named_buffers():
        if key.endswith(("running_var", "input_max", "output_max")):  # a loader of parameters alone would miss these
            stored.uniform_(0.5, 1.5)
    model.get_output_embeddings().weight.data[config.audio_token_id] = 0  # a trained model never writes it
    model.generation_config.update(do_sample=True, temperature=5.0, eos_token_id=2)
    model.save_pretrained(folder, max_shard_size="100KB" if kind == "glmasr" else "1GB")
    if name != kind:
        adapter = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(model, adapter).save_pretrained(folder)
    return str(folder)


def rows_for(name, folder):
    """Eight rows of unequal clips, with each kind of conversation that the family takes."""
    rows = spoken_rows(folder, 8)
    if name != "qwen3_asr":
        rows[1] = {"prompt": "go up", "response": "no no"}
        rows[4] |= {"prompt": "Write this: <|audio|> now", "response": "right right right"}
    if name in ("qwen2_audio", "voxtral", "gemma4"):
        rows[2] = {"audio": ["2.wav", "1.wav"], "text": ["one", "two up"], "prompt": "A: <|audio|> B: <|audio|> Both?"}
    return write_rows(folder / "rows.jsonl", rows)


def _parts(prompt):
    pieces = filter(None, re.split(r"(<\|audio\|>)", prompt))
    return [{"type": "audio", "audio": ""} if one == "<|audio|>" else {"type": "text", "text": one} for one in pieces]


def _voxtrals_inputs(folder, prompt, clips):
    """A test holds these to mistral-common's, where that is installed."""
    words = transformers.AutoTokenizer.from_pretrained(folder, mistral_format=False)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    text = f"<s>[INST]{prompt}[/INST]" if prompt != PROMPT else "<s>[INST]<|audio|>[/INST][TRANSCRIBE]"
    for clip in clips:
        text = text.replace("<|audio|>", "[BEGIN_AUDIO]" + "[AUDIO]" * 375 * -(-len(clip) // 480000), 1)
    inputs, processor = dict(words([text], return_tensors="pt")), transformers.VoxtralProcessor(extractor, words)
    if clips:
        inputs["input_features"] = processor._retrieve_input_features(clips, **processor.audio_kwargs)
    return words, inputs


def _gemmas_inputs(folder, prompt, clips):
    """Its whole processor needs torchvision."""
    words = transformers.AutoTokenizer.from_pretrained(folder)
    text = words.apply_chat_template(
        [{"role": "user", "content": _parts(prompt)}], tokenize=False, add_generation_prompt=True
    )
    audio = transformers.AutoFeatureExtractor.from_pretrained(folder)(clips, return_tensors="pt") if clips else {}
    markers = types.SimpleNamespace(**{key: getattr(words, key) for key in ("audio_token", "boa_token", "eoa_token")})
    expand = transformers.models.gemma4.processing_gemma4.Gemma4Processor.replace_audio_token
    expanded = (expand(markers, audio, place) for place in range(len(clips)))
    text = re.sub(r"<\|audio\|>", lambda _: next(expanded), text)
    return words, {**words([text], return_tensors="pt"), **audio}


def stock_inputs(folder, prompt, clips):
    """The tokenizer, and what the family's own processor makes of one turn."""
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    if kind in ("voxtral", "gemma4"):
        return (_voxtrals_inputs if kind == "voxtral" else _gemmas_inputs)(folder, prompt, clips)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if prompt == PROMPT and kind == "glmasr":
        return processor.tokenizer, dict(processor.apply_transcription_request(clips[0]))
    if kind == "granite_speech":
        prompt = prompt.replace(PROMPT, "<|audio|>can you transcribe the speech into a written format?")
    turns = [{"role": "user", "content": prompt if kind == "granite_speech" else _parts(prompt)}]
    writer = processor.tokenizer if kind == "granite_speech" else processor
    text = writer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return processor.tokenizer, dict(processor(text=[text], audio=clips or None, return_tensors="pt"))


def stock_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return stock_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _stock_name(model, name):
    """Of a tensor in one of our checkpoints."""
    is_granite = model.config.model_type == "granite_speech"
    projector = "projector" if is_granite else "embed_audio" if hasattr(model.model, "embed_audio") else None
    for old, new in {
        "base_model.model.": "",
        ".base_layer.": ".",
        "language_model.lm_head": "lm_head",
        "language_model.model.": "model.language_model.",
        "multi_modal_projector.stock.": f"model.{projector or 'multi_modal_projector'}.",
        "audio_tower.": "model.encoder." if is_granite else "model.audio_tower.",
    }.items():
        name = name.replace(old, new)
    return name


def loss_and_gradients(checkpoint, manifest, scale):
    """The stock forward's cross-entropy, one row at a time, with a checkpoint's tensors. `scale` is LoRA's."""
    source = json.loads((Path(checkpoint) / "config.json").read_text())["text_model_id"]
    model, stored = stock_model(source), load_file(Path(checkpoint) / "model.safetensors")
    if model._hf_peft_config_loaded:
        model.disable_adapters()  # the checkpoint holds them
    own = {name.replace(".base_layer.", "."): (name, one.detach()) for name, one in model.named_parameters()}
    tensors = {_stock_name(model, name): tensor.requires_grad_() for name, tensor in stored.items()}
    weights = {own[name][0]: tensor for name, tensor in tensors.items() if ".lora_" not in name}
    for name in [name for name in tensors if ".lora_A." in name]:
        key, weight = own[name.replace("lora_A.default.", "")]
        weights[key] = weights.get(key, weight) + scale * tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
    losses = []
    for row in read_rows(manifest):
        files, texts = ([one] if isinstance(one, str) else one for one in (row.get("audio", []), row.get("text", [])))
        clips = [to_waveform(Path(manifest).parent / file, None) for file in files]
        words, inputs = stock_inputs(source, row.get("prompt", PROMPT), clips)
        lead = "language None<asr_text>" if model.config.model_type == "qwen3_asr" else ""
        reply = torch.tensor([*words.encode(lead + row.get("response", " ".join(texts)), add_special_tokens=False), 2])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], reply[None]], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        logits = torch.func.functional_call(model, weights, kwargs=inputs).logits[0, -len(reply) - 1 : -1]
        losses.append(F.cross_entropy(logits, reply, reduction="none"))
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), {name: tensor.grad for name, tensor in stored.items()}


def tuning(name, encoder=True):
    """Keys for a run in which each part trains. The adapters' scale is 2."""
    llm = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}
    audio = {"r": 2, "lora_alpha": 4, "unfreeze_layers": ["layers.1"]} if encoder else {}
    return {"model_load_dir": published(name), "text_model_lora_config": llm, "audio_model_lora_config": audio}


def assert_matches_the_stock_forward(run, manifest, losses, rate):
    """For two steps of plain SGD, of which the second's change in the weights is the gradient."""
    loss, gradients = loss_and_gradients(run / "checkpoint-1", manifest, scale=2)
    assert abs(losses[1] - loss) < 2e-5 * loss
    before, after = (load_file(folder / "model.safetensors") for folder in (run / "checkpoint-1", run))
    assert sum(one is not None and bool(one.any()) for one in gradients.values()) > 0.8 * len(after)
    for name in after:
        wanted = torch.zeros_like(after[name]) if gradients[name] is None else gradients[name]
        step = (before[name] - after[name]) / rate
        torch.testing.assert_close(
            step,
            wanted,
            rtol=1e-3,
            atol=4e-6 + 2e-4 * wanted.abs().max(),
            msg=lambda text, name=name: f"{name}: {text}",
        )
