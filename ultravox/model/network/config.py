"""The contents of config.json."""

import dataclasses
import json
from typing import Any

import transformers

from ultravox.model.carried_code import CODE_MODULE
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import HintConfig, with_carried_folders
from ultravox.model.network.encoders import FRAMES_PER_SECOND
from ultravox.model.weights.model_files import read_backbone_config, read_config_file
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
    *("text_model_quantization", "num_projector_layers", "hint_config"),
)
TRANSCRIPT, REPLY = "transcript", "reply"
AUTO_MAP = {f"Auto{kind}": f"{CODE_MODULE}.Ultravox{kind}" for kind in ("Config", "Model", "Processor")}
PIPELINES = {
    "ultravox-pipeline": {"impl": f"{CODE_MODULE}.UltravoxPipeline", "pt": ["AutoModel"], "type": "multimodal"}
}


def hub_options_of(kwargs: dict[str, Any], names: tuple[str, ...] = HUB_OPTIONS) -> dict[str, Any]:
    return {name: kwargs[name] for name in names if kwargs.get(name) is not None}


class UltravoxConfig(transformers.PreTrainedConfig):
    """Names the two backbones and gives the projector's shape.

    A backbone with an id takes its config and weights from there, at the recorded revision. One without has its
    config inline and its weights in the checkpoint. `hidden_size` is the projector's width, not the LLM's.
    """

    model_type = "ultravox"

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
        for side in ("audio", "text"):
            source, inline = getattr(self, f"{side}_model_id"), getattr(self, f"{side}_config")
            if source is not None and not isinstance(inline, transformers.PreTrainedConfig):
                revision = getattr(self, f"{side}_model_revision")
                inline = read_backbone_config(source, f"{side}_model", revision, **access)
            elif isinstance(inline, dict):
                inline = transformers.AutoConfig.for_model(**inline)
            setattr(self, f"{side}_config", inline)
        if self.text_config is not None:
            self.vocab_size = self.text_config.get_text_config().vocab_size
        super().__post_init__(**kwargs)

    @property
    def context_length(self) -> int | None:
        return getattr(self.text_config.get_text_config(), "max_position_embeddings", None)

    @property
    def silent_frames(self) -> int:
        """The silence that ends each chunk. Whisper's decoder needs it to know where to stop; the LLM never gets it."""
        return round(self.hint_config.silence_secs * FRAMES_PER_SECOND) if self.hint_config else 0

    @property
    def silent_seconds(self) -> float:
        return self.silent_frames / FRAMES_PER_SECOND

    @property
    def longest_chunk_secs(self) -> float:
        """What the encoder hears at once, before that silence."""
        return 30 - self.silent_seconds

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
        """Like `from_pretrained`, with a clear error for anything that is not an Ultravox model."""
        file = read_config_file(local_source(source), "model", **hub_options)
        try:
            stored = cls._dict_from_json_file(file)
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}.") from error
        if stored.get("model_type") != cls.model_type:
            raise InputError(f"'{source}' is a '{stored.get('model_type')}' model, not an Ultravox checkpoint.")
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
