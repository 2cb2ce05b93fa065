"""The keys that decide a run's weights, so that a resumed run must have the same.

The docstrings are the text of `--help`.
"""

from dataclasses import dataclass, field
from typing import Any

from ultravox.cli.layered_settings import structured
from ultravox.data.settings import CROSS_ENTROPY, DatasetArgs
from ultravox.training.setup.feature_settings import (
    AlignmentSettings,
    ConfidenceSettings,
    HintSettings,
    HotWordSettings,
    QuantizationSettings,
)


@dataclass
class LoraSettings:
    """What trains in one backbone. By default nothing does."""

    r: int = 0
    """LoRA rank. 0 adds no adapters, and leaves those of a loaded model frozen."""
    lora_alpha: float | None = None
    """The adapters' output is scaled by lora_alpha / r. Unset: 8, or the loaded model's."""
    target_modules: list[str] = structured()
    """Names of the linear layers to adapt. Unset: the family's q and k projections, or the loaded model's."""
    unfreeze_layers: list[str] = structured()
    """Regular expressions for weights that train in full, such as layers.3; '.*' is the whole backbone."""

    @property
    def trains(self) -> bool:
        return bool(self.r or self.unfreeze_layers)


@dataclass
class LossSettings:
    """What the model is trained to do."""

    loss_function: str = CROSS_ENTROPY
    """CrossEntropy (ce) learns the replies. KL_Divergence (kl) learns to answer audio as the LLM answers its text."""
    kl_temperature: float = 2.0
    """Distillation's softmax temperature."""
    eot_loss_weight: float = 1.0
    """Weight of distillation's extra term on each reply's end of turn."""
    teacher_model: str | None = None
    """Distil from this LLM, which must have the same vocabulary. Unset: text_model as it was loaded."""
    teacher_hears_audio: bool = False
    """Distil from the model in model_load_dir hearing the same audio, unquantized, rather than reading its text."""


@dataclass
class RecipeSettings:
    model_type: str = "ultravox"
    """The architecture; only ultravox."""
    text_model: str | None = None
    """The LLM: a Hub id or a folder."""
    audio_model: str | None = None
    """The encoder, a Whisper, Parakeet, Moonshine or wav2vec2-family model: a Hub id or a folder."""
    model_load_dir: str | None = None
    """Start from this Ultravox model or audio LLM, with its backbones and projector: a folder, Hub id or wandb://."""
    data_type: str = "auto"
    """The backbones' dtype: auto, bfloat16, float16 or float32. auto takes bfloat16 where the hardware has it."""
    projector_hidden_size: int | None = None
    """The projector's width. Unset: 4096, or the loaded model's."""
    stack_factor: int | None = None
    """Encoder frames per LLM token. Unset: about 6 tokens a second, which is 8 for Whisper, or the loaded model's."""
    projector_ln_mid: bool | None = None
    """Normalise inside the projector rather than after it. Unset: true, or the loaded model's."""
    num_projector_layers: int | None = None
    """Above 0, the projector is this many layers of the encoder's shape. Unset: 0, or the loaded model's."""
    audio_latency_block_size: int | None = None
    """Let a Whisper frame attend only to its own block of this many frames and to earlier blocks."""
    pad_audio_to_30s: bool | None = None
    """Pad every clip to 30 s, as llama.cpp does, for a GGUF export. Unset: false, or the loaded model's."""
    chat_template: str | None = None
    """Jinja text, or a file of it, to use in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, Any] = structured(dict)
    """Arguments of the chat template. enable_thinking is false unless set."""

    text_model_lora_config: LoraSettings = field(default_factory=LoraSettings)
    audio_model_lora_config: LoraSettings = field(default_factory=LoraSettings)

    loss_config: LossSettings = field(default_factory=LossSettings)
    loss_mask_type: str = "last_assistant"
    """The tokens under loss: last_assistant (with any tool calls before it), all_assistant, after_audio or all."""
    max_response_tokens: int | None = None
    """Cut the last reply to this many tokens. A cut reply has no end of turn."""

    alignment_config: AlignmentSettings = field(default_factory=AlignmentSettings)
    hint_config: HintSettings = field(default_factory=HintSettings)
    hot_words_config: HotWordSettings = field(default_factory=HotWordSettings)
    confidence_config: ConfidenceSettings = field(default_factory=ConfidenceSettings)
    quantization_config: QuantizationSettings = field(default_factory=QuantizationSettings)

    train_dataset_args: DatasetArgs = field(default_factory=DatasetArgs)
    train_augmentations: list[Any] = structured()
    """Changes to training audio, each a name or '{name, p, ...}'."""
    augmentation_variants: int = 0
    """Draw only this many versions of each training clip, one for each pass in turn, so that they can be cached."""
    text_only_share: float = 0.0
    """Train this share of the rows, drawn afresh in each pass, with the transcript in place of the clip."""
    max_dropped_frames: int = 0
    """Drop from 0 to this many encoder frames at each training clip's start, so that frames stack differently."""
    frame_dropout: float = 0.0
    """Zero this share of the encoder's output values in training, and half this share of whole frames."""
    seed: int = 42
    """Seeds new weights, the order of rows and augmentation."""

    optimizer: str = "adamw_torch"
    """adamw_torch (fused where the device allows), adamw_torch_fused, sgd, adagrad, rmsprop or adafactor."""
    lr: float = 2e-3
    """Peak learning rate."""
    projector_lr: float | None = None
    """The projector's peak learning rate, on the same schedule. Unset: lr."""
    audio_model_lr: float | None = None
    """The same for what trains in the encoder. Unset: lr."""
    text_model_lr: float | None = None
    """The same for what trains in the LLM. Unset: lr."""
    lr_scheduler: str = "cosine"
    """A transformers schedule, such as constant, linear, cosine or cosine_with_min_lr."""
    lr_scheduler_kwargs: dict[str, Any] = structured(dict)
    """Arguments of the schedule, such as '{min_lr_rate: 0.1}'."""
    lr_warmup_steps: float = 0.0
    """Steps of linear warm-up; below 1, a share of the run."""
    weight_decay: float = 0.0
    """Weight decay, on all but norms and biases."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm. 0 does not clip."""
