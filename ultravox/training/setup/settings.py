"""Every key of a training run. The docstrings are the text of `--help`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ultravox.cli.layered_settings import structured
from ultravox.cli.value_checks import at_least, below, one_of
from ultravox.data.settings import DISTILLATION, LOSS_MASK_TYPES, DatasetArgs, SetChoice, loss_name
from ultravox.evaluation.settings import ScoringSettings
from ultravox.model.input_errors import InputError
from ultravox.training.setup.recipe_settings import RecipeSettings

DATA_TYPES = ("auto", "bfloat16", "float16", "float32")


@dataclass
class TrainSettings(ScoringSettings, RecipeSettings):
    """Training keys. Each is a flag, and a key of a --config_path file."""

    # A resumed run may change these and the scoring keys.
    # Its rows, its batch and its length are compared once they are worked out.

    loop_guard_tokens: int | None = None
    """The saved model ends a reply that loops for 16 times this many tokens. Unset: 0 (off), or the loaded model's."""
    ctc_guide: float | None = None
    """The weight of CTC's scores in the saved model's transcripts. Needs alignment_config.weight. Unset: 0 (off)."""
    constrain: bool | None = None
    """The saved model's tool calls always fit their schema. Unset: false, or the loaded model's."""
    min_confidence: float | None = None
    """The saved model withholds calls of lower confidence. See confidence_config. Unset: 0, or the loaded model's."""

    # Sequence, because simple-parsing refuses a list of dataclasses.
    train_sets: Sequence[SetChoice] = structured()
    """Data to train on: paths or names of sets, or '{name, weight, loss_function}'."""
    val_sets: Sequence[SetChoice] = structured()
    """Data whose loss is measured before the first step, every val_steps and at the end."""
    val_dataset_args: DatasetArgs = field(default_factory=DatasetArgs)
    num_workers: int | None = None
    """Processes per rank that decode audio during the step. Unset: up to 4, as cores allow."""
    cache_dir: str | None = None
    """Where the frozen encoder's and teacher's outputs are kept. Unset: ~/.cache/ultravox."""
    cache_max_gb: float = 20.0
    """The cache's size limit. 0 turns it off."""

    batch_size: int = 4
    """Rows per process and accumulation step."""
    grad_accum_steps: int = 1
    """Batches per optimizer step."""
    max_batch_tokens: int | None = None
    """Split a batch into passes of at most this many tokens; the gradient is the same. Unset: 1280 on CPU."""
    max_steps: int = 0
    """Optimizer steps. 0 or -1: use num_epochs."""
    num_epochs: float = 1.0
    """Passes over the training data."""
    val_batch_size: int | None = None
    """Rows per process in validation. Unset: batch_size."""
    use_fsdp: bool = False
    """Shard the model over the processes; the same as --backend fsdp."""
    backend: str = "auto"
    """auto, ddp, fsdp or xla. auto is one process, or ddp when there are several."""
    num_processes: int | None = None
    """Processes to start. Unset, for ddp and fsdp: one per GPU, or two on CPU."""
    fsdp_shard_size: int | None = None
    """Ranks that share one copy of the model. Unset: those of one machine."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    keep_products: bool = False
    """With gradient_checkpointing, recompute all but the matrix products. That saves less memory, in far less time."""
    torch_compile: bool | None = None
    """Compile the layers and the loss: true, false or auto. Unset: auto, which does where the run repays it."""

    exp_name: str | None = None
    """The run's name in W&B and in the default output_dir."""
    output_dir: str | None = None
    """Where the model, checkpoints and logs go. Unset: runs/EXP_NAME, or else runs/DATE-TIME."""
    do_train: bool = True
    """Train. If false, the starting model is validated, saved and scored."""
    do_eval: bool = True
    """Score eval_sets at the end."""
    eval_on_start: bool = False
    """Score eval_sets before the first step too, into the folder `before`, and print both at the end."""
    val_steps: float = 0.25
    """Steps between validations. Below 1, a share of the run; 0 is never."""
    save_steps: float = 0.25
    """Steps between checkpoints. Below 1, a share of the run; 0 is never."""
    save_total_limit: int = 3
    """How many of the newest checkpoints stay, beside the best by validation loss. 0 keeps all."""
    logging_steps: float = 1.0
    """Steps between lines of metrics.jsonl. Below 1, a share of the run; 0 is never."""
    report_logs_to: list[str] = structured()
    """Also log to wandb, tensorboard or both."""
    run_tags: list[str] = structured()
    """Tags of the W&B run."""
    log_model_artifact: bool = False
    """Upload the final model to W&B as an artifact named after the run. Needs wandb in report_logs_to."""
    profile_steps: int = 0
    """Profile this many steps, after the first two, into the folder `profile`: a torch trace and a table of times."""
    resume: bool = False
    """Continue from the newest whole checkpoint in output_dir, or start fresh if there is none."""
    resume_from_load_dir: bool = False
    """Continue the run whose checkpoint is in model_load_dir, with its optimizer and step, into output_dir."""

    def loss_of(self, choice: SetChoice) -> str:
        return choice.loss_function or self.loss_config.loss_function

    def pass_token_limit(self, device_type: str) -> int | None:
        # A CPU is at full speed well below this, so a larger pass would only take memory.
        return self.max_batch_tokens or (1280 if device_type == "cpu" else None)

    @property
    def warms_up(self) -> bool:
        return bool(self.alignment_config.steps and self.do_train and not self.model_load_dir)

    @property
    def distils(self) -> bool:
        return any(self.loss_of(choice) == DISTILLATION for choice in (*self.train_sets, *self.val_sets))

    def check(self) -> None:
        """Refuse what cannot work, and give each choice its one spelling."""
        self._check_choices()
        self._check_numbers()
        self.check_scoring_keys()
        if self.use_fsdp and self.backend not in ("auto", "fsdp"):
            raise InputError(f"use_fsdp contradicts backend '{self.backend}'. Set only one.")
        self.backend = "fsdp" if self.use_fsdp else self.backend
        if not self.model_load_dir and not (self.text_model and self.audio_model):
            raise InputError("Set text_model and audio_model, or model_load_dir. configs/small.yaml is a small recipe.")
        if self.keep_products and not self.gradient_checkpointing:
            raise InputError("keep_products is a way of checkpointing. Set gradient_checkpointing too.")
        if self.resume_from_load_dir and not self.model_load_dir:
            raise InputError("resume_from_load_dir needs model_load_dir.")
        if self.do_train and not self.train_sets:
            raise InputError("train_sets is empty. Give a manifest, as in --train_sets data/train.jsonl.")
        self.alignment_config.check()
        self.hint_config.check()
        self.hot_words_config.check()
        self.confidence_config.check()
        self.quantization_config.check()
        self._check_distillation()

    def _check_distillation(self) -> None:
        loss = self.loss_config
        if self.loss_mask_type == "all" and self.distils:
            raise InputError("loss_mask_type 'all' cannot be distilled: use after_audio, or CrossEntropy.")
        if (loss.teacher_model or loss.teacher_hears_audio) and not self.distils and loss.loss_function != DISTILLATION:
            raise InputError(
                "loss_config names a teacher, but nothing is distilled. Set loss_function to KL_Divergence."
            )
        if loss.teacher_hears_audio and (loss.teacher_model or not self.model_load_dir):
            raise InputError("teacher_hears_audio makes model_load_dir the teacher. Give that, and no teacher_model.")

    def _check_choices(self) -> None:
        self.model_type = one_of("model_type", self.model_type, ["ultravox"])
        self.data_type = one_of("data_type", self.data_type, DATA_TYPES)
        self.loss_config.loss_function = loss_name("loss_config.loss_function", self.loss_config.loss_function)
        self.loss_mask_type = one_of("loss_mask_type", self.loss_mask_type, LOSS_MASK_TYPES)
        self.backend = one_of("backend", self.backend, ("auto", "ddp", "fsdp", "xla"))
        self.device = one_of("device", self.device, ("auto", "cpu", "cuda", "mps"))
        optimizers = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop", "adafactor")
        self.optimizer = one_of("optimizer", self.optimizer, optimizers)
        self.lr_scheduler = self.lr_scheduler.lower()
        sinks = [one_of("report_logs_to", sink, ("wandb", "tensorboard", "none")) for sink in self.report_logs_to]
        self.report_logs_to = [sink for sink in sinks if sink != "none"]
        if self.log_model_artifact and "wandb" not in self.report_logs_to:
            raise InputError("log_model_artifact needs wandb in report_logs_to.")
        for choice in (*self.train_sets, *self.val_sets, *self.eval_sets):
            choice.check()

    def _check_numbers(self) -> None:
        at_least(1, self, "batch_size", "grad_accum_steps", "val_batch_size", "num_processes", "fsdp_shard_size")
        at_least(1, self, "stack_factor", "audio_latency_block_size", "max_response_tokens", "max_batch_tokens")
        at_least(0, self, "lr", "lr_warmup_steps", "weight_decay", "max_grad_norm", "seed")
        at_least(0, self, "projector_lr", "audio_model_lr", "text_model_lr")
        for role in ("audio_model", "text_model"):
            if getattr(self, f"{role}_lr") is not None and not getattr(self, f"{role}_lora_config").trains:
                raise InputError(f"{role}_lr is set, but nothing there trains. Set {role}_lora_config, or remove it.")
        at_least(0, self, "val_steps", "save_steps", "logging_steps", "save_total_limit", "profile_steps")
        at_least(0, self, "num_projector_layers", "ctc_guide", "loop_guard_tokens", "min_confidence")
        if (self.min_confidence or 0) > 1:
            raise InputError(f"min_confidence must be from 0 to 1, not {self.min_confidence:g}.")
        at_least(0, self, "num_workers", "cache_max_gb")
        at_least(0, self, "max_dropped_frames", "frame_dropout", "augmentation_variants", "text_only_share")
        below(2**32, self, "seed")  # the Trainer seeds NumPy with it
        if max(self.frame_dropout, self.alignment_config.frame_dropout) >= 1:
            raise InputError("frame_dropout must be below 1.")
        if self.text_only_share >= 1:
            raise InputError("text_only_share must be below 1.")
        if self.text_only_share and not self.text_model_lora_config.trains:
            raise InputError("text_only_share teaches only the LLM, which is frozen. Set text_model_lora_config.r.")
        at_least(-1, self, "max_steps")
        at_least(2, self, "projector_hidden_size")
        at_least(0, self.loss_config, "eot_loss_weight", prefix="loss_config.")
        at_least(1e-3, self.loss_config, "kl_temperature", prefix="loss_config.")
        for key in ("text_model_lora_config", "audio_model_lora_config"):
            at_least(0, getattr(self, key), "r", prefix=f"{key}.")
        for key in ("train_dataset_args", "val_dataset_args"):
            getattr(self, key).check(key)
        for key in ("val_steps", "save_steps", "logging_steps", "lr_warmup_steps"):
            if getattr(self, key) > 1 and getattr(self, key) % 1:
                raise InputError(f"{key} must be a whole number of steps, or a share below 1.")
        if self.max_steps <= 0 and self.num_epochs <= 0:
            raise InputError("Set max_steps or num_epochs above 0.")
        if (self.projector_hidden_size or 0) % 2:
            raise InputError("projector_hidden_size must be even, as the projector halves it.")
