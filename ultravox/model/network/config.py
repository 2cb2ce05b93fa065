"""The contents of config.json."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import transformers

from ultravox.model.carried_code import CODE_MODULE
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import HintConfig, with_carried_folders
from ultravox.model.network.audio_llms import AUDIO_LLMS
from ultravox.model.network.encoders import CHUNK_SECONDS, Encoder, encoder_family
from ultravox.model.weights.model_files import current_revision, portable_id, read_backbone_config, read_config_file
from ultravox.model.weights.published_layout import DEFAULTS_FILE, optional_json, published_lora
from ultravox.model.weights.stored_formats import declared_quantization, is_widened
from ultravox.model.weights.wandb_artifacts import local_source

# Raised whenever an older reader would be wrong, as it would be by passing over a key that it does not know.
FORMAT_VERSION = 2
# These hold for a model's backbones too. The others name a place in the model's own repository.
ACCESS_OPTIONS = ("cache_dir", "local_files_only", "token")
HUB_OPTIONS = (*ACCESS_OPTIONS, "force_download", "revision", "subfolder")
# How a model chooses its replies, unless it is told otherwise.
DECODING_KEYS = ("loop_guard_tokens", "ctc_guide", "constrain", "min_confidence")
# Models that differ in one of these have weights that mean different things.
NETWORK_KEYS = (
    *("audio_model_id", "text_model_id", "audio_model_revision", "text_model_revision", "audio_config", "text_config"),
    *("hidden_size", "stack_factor", "projector_ln_mid", "audio_latency_block_size", "pad_audio_to_30s"),
    *("text_model_quantization", "num_projector_layers", "hint_config", "audio_llm"),
)
# What an audio LLM's export keeps beside its stock config.
ASKING_KEYS = (
    *("default_prompt", "default_system_prompt", "default_tools", "chat_template_kwargs", "stop_token_ids", "task"),
    *("longest_clip_secs", "most_turns", "calls_after_results", "needs_float32", *DECODING_KEYS),
)
# Named apart from their table, which the code in an Ultravox model's folder leaves out.
AUDIO_LLM_TYPES = ("qwen2_audio", "qwen3_asr", "voxtral", "glmasr", "granite_speech", "gemma4")
TRANSCRIPT, REPLY = "transcript", "reply"
AUTO_MAP = {f"Auto{kind}": f"{CODE_MODULE}.Ultravox{kind}" for kind in ("Config", "Model", "Processor")}
PIPELINES = {
    "ultravox-pipeline": {"impl": f"{CODE_MODULE}.UltravoxPipeline", "pt": ["AutoModel"], "type": "multimodal"}
}


def hub_options_of(kwargs: dict[str, Any], names: tuple[str, ...] = HUB_OPTIONS) -> dict[str, Any]:
    return {name: kwargs[name] for name in names if kwargs.get(name) is not None}


def _as_composite(family: str, source: str, commit: str, **hub_options: Any) -> dict[str, Any]:
    """The config.json that we would write for a published audio LLM. All were trained on clips of 30 s or more."""
    revision = current_revision(source, "model") if Path(source).is_dir() else commit
    own = optional_json(source, "config.json", **hub_options)
    stored = {
        "audio_llm": family,
        "longest_clip_secs": CHUNK_SECONDS,
        "dtype": own.get("dtype", own.get("torch_dtype")),
    }
    stored["text_model_lora_config"] = published_lora(source, **hub_options)
    if own.get("has_lora_adapter", family == "granite_speech") and not stored["text_model_lora_config"]:
        raise InputError(f"'{source}' lacks the adapter that its config.json calls for. Download it again.")
    for side in ("audio", "text"):
        stored |= {f"{side}_model_id": source, f"{side}_model_revision": revision}
    return stored | optional_json(source, DEFAULTS_FILE, **hub_options)


class UltravoxConfig(transformers.PreTrainedConfig):
    """Names the two backbones and gives the projector's shape.

    A backbone with an id takes its config and weights from there, at the recorded revision. One without has its
    config inline and its weights in the checkpoint. `hidden_size` is the projector's width, not the LLM's.

    With `audio_llm`, both ids name one published model of that family, whose own config is `whole_config`.
    """

    model_type = "ultravox"

    audio_llm: str | None = None
    audio_model_id: str | None = None
    text_model_id: str | None = None
    audio_model_revision: str | None = None
    text_model_revision: str | None = None
    audio_config: Any = None
    text_config: Any = None
    hidden_size: int = 4096
    stack_factor: int = 8
    norm_init: float = 0.4
    projector_act: str = "swiglu"
    projector_ln_mid: bool = False
    num_projector_layers: int = 0
    hint_config: HintConfig | None = None
    audio_latency_block_size: int | None = None
    pad_audio_to_30s: bool = False
    audio_token_index: int | None = None
    audio_model_lora_config: dict[str, Any] | None = None
    text_model_lora_config: dict[str, Any] | None = None
    text_model_quantization: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    default_prompt: str | None = None
    default_system_prompt: str | None = None
    default_tools: list[dict[str, Any]] | None = None
    task: str | None = None  # what it was trained to answer its default prompt with: TRANSCRIPT, or another REPLY
    longest_clip_secs: float | None = None  # of those that it was trained on
    most_turns: int | None = None  # the user's, in one training row
    calls_after_results: bool | None = None  # whether its rows did; None if its LLM was not tuned on tools
    constrain: bool = False
    min_confidence: float = 0.0
    stop_token_ids: list[int] | None = None
    loop_guard_tokens: int = 0
    ctc_guide: float = 0.0
    ctc_tokens: str | None = None  # the ids that CTC learnt, the blank first; as text, since a list takes a line each
    needs_float32: bool = False  # whether 16 bits would round its merged adapters away
    vocab_size: int | None = None
    format_version: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if (self.format_version or 0) > FORMAT_VERSION:
            raise InputError(
                f"This model has format version {self.format_version}, and this code reads up to {FORMAT_VERSION}. "
                "Upgrade ultravox."
            )
        if self.projector_act != "swiglu":
            raise InputError(f"projector_act is '{self.projector_act}', but only 'swiglu' projectors are supported.")
        if isinstance(self.default_tools, str):
            self.default_tools = json.loads(self.default_tools)
        if isinstance(self.hint_config, dict):
            self.hint_config = HintConfig.read(self.hint_config)
        access = kwargs.pop("hub_access", {})  # taken out, so that a token is never saved
        if self.audio_llm:
            self._take_parts_of_whole(access)
        for side in ("audio", "text"):
            source, inline = getattr(self, f"{side}_model_id"), getattr(self, f"{side}_config")
            if source is not None and not isinstance(inline, transformers.PreTrainedConfig):
                revision = getattr(self, f"{side}_model_revision")
                inline = read_backbone_config(source, f"{side}_model", revision, **access)
            elif isinstance(inline, dict):
                inline = transformers.AutoConfig.for_model(**inline)
            # Parakeet is published with a CTC head or a transducer around its encoder.
            is_wrapped = side == "audio" and str(getattr(inline, "model_type", "")).startswith("parakeet")
            setattr(self, f"{side}_config", getattr(inline, "encoder_config", inline) if is_wrapped else inline)
        if self.text_config is not None:
            self.vocab_size = self.text_config.get_text_config().vocab_size
        super().__post_init__(**kwargs)

    def _take_parts_of_whole(self, access: dict[str, Any]) -> None:
        source, family = str(self.text_model_id), AUDIO_LLMS[str(self.audio_llm)]
        whole = self.whole_config = read_backbone_config(source, "model", self.text_model_revision, **access)
        self.audio_config, self.text_config = getattr(whole, family.config_name), copy.deepcopy(whole.text_config)
        if self.audio_config is None:
            raise InputError(f"'{source}' has no audio tower. Give it as text_model, beside an audio_model.")
        if hasattr(whole, "thinker_config"):
            raise InputError(f"'{source}' is laid out for the qwen-asr package. Use its release that ends in -hf.")
        if declared_quantization(whole):
            raise InputError(f"'{source}' is a quantized {self.audio_llm} model. Use its bfloat16 release.")
        ties = family.stock_class()._tied_weights_keys and getattr(whole, "tie_word_embeddings", False)
        self.text_config.tie_word_embeddings, self.stack_factor = bool(ties), self.encoder.stack_factor

    @property
    def encoder(self) -> Any:
        """The family of its encoder, or of the audio LLM that it is."""
        family: type[Encoder] = AUDIO_LLMS[self.audio_llm] if self.audio_llm else encoder_family(self.audio_config)
        return family(self)

    def estimated_tokens(self, seconds: float) -> float:
        """About what a clip takes in a prompt."""
        return self.encoder.heard_frames(seconds) / self.stack_factor

    @property
    def is_published_audio_llm(self) -> bool:
        """Whether it was read from a folder of the stock class, and not from one that a run saved."""
        return bool(self.audio_llm and not self.format_version)

    @property
    def context_length(self) -> int | None:
        return getattr(self.text_config.get_text_config(), "max_position_embeddings", None)

    @property
    def silent_frames(self) -> int:
        """The silence that ends each chunk. Whisper's decoder needs it to know where to stop; the LLM never gets it."""
        return round(self.hint_config.silence_secs * self.encoder.frames_per_second) if self.hint_config else 0

    @property
    def silent_seconds(self) -> float:
        return self.silent_frames / self.encoder.frames_per_second

    @property
    def longest_chunk_secs(self) -> float:
        """What the encoder hears at once, before that silence."""
        return CHUNK_SECONDS - self.silent_seconds

    @property
    def transcribes(self) -> bool:
        """Whether its default prompt asks for a transcript. Where no `task` was recorded, its other keys tell."""
        if self.task or self.ctc_tokens:
            return self.task != REPLY
        has_words = (self.default_prompt or "").strip() != AUDIO_PLACEHOLDER
        return not self.default_tools and (has_words or bool(self.hint_config and self.hint_config.trust))

    def widen_limits(self, longest_clip_secs: float, most_turns: int) -> None:
        """Records what it has now been trained on too."""
        self.longest_clip_secs = round(max(self.longest_clip_secs or 0, longest_clip_secs), 2) or None
        self.most_turns = max(self.most_turns or 0, most_turns) or None

    @classmethod
    def read(cls, source: str, **hub_options: Any) -> "UltravoxConfig":
        """Like `from_pretrained`, with a clear error for anything that is neither ours nor a known audio LLM."""
        file = read_config_file(local_source(source), "model", **hub_options)
        try:
            stored = cls._dict_from_json_file(file)
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}.") from error
        if (kind := stored.get("model_type")) in AUDIO_LLM_TYPES:
            stored = _as_composite(kind, portable_id(local_source(source)), file.parent.name, **hub_options)
        elif kind != cls.model_type:
            raise InputError(
                f"'{source}' is a '{kind}' model, not an Ultravox checkpoint or an audio LLM of these families: "
                f"{', '.join(AUDIO_LLM_TYPES)}."
            )
        stored = with_carried_folders(stored, local_source(source), **hub_options)
        return cls(**stored | {"hub_access": hub_options_of(hub_options, ACCESS_OPTIONS)})

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        """`from_pretrained` comes through here, and would otherwise drop the options before the backbones are read."""
        stored, unused = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        stored = with_carried_folders(stored, str(pretrained_model_name_or_path), **hub_options_of(kwargs))
        return stored | {"hub_access": hub_options_of(kwargs, ACCESS_OPTIONS)}, unused

    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict()
        stored.pop("whole_config", None)
        for side in ("audio", "text"):
            if stored[f"{side}_model_id"] is not None:
                del stored[f"{side}_config"]
            elif stored[f"{side}_config"] is not None:
                stored[f"{side}_config"].pop("_name_or_path", None)
        if stored.get("text_config") and is_widened(declared_quantization(self.text_config)):
            for part in (stored["text_config"], stored["text_config"].get("text_config") or {}):
                part.pop("quantization_config", None)  # the weights beside an inline config are plain floats
        stored["hint_config"] = self.hint_config and dataclasses.asdict(self.hint_config)
        if self.default_tools is not None:
            # As text, because config.json is written with sorted keys, and their order is part of the prompt.
            stored["default_tools"] = json.dumps(self.default_tools, ensure_ascii=False)
        return {**stored, "format_version": FORMAT_VERSION, "auto_map": AUTO_MAP, "custom_pipelines": PIPELINES}
