model_type: ultravox
text_model: null
audio_model: null
model_load_dir: SAMPLE/export
data_type: float32
projector_hidden_size: 32
stack_factor: 8
projector_ln_mid: true
num_projector_layers: 0
audio_latency_block_size: null
pad_audio_to_30s: false
chat_template: null
chat_template_kwargs: {}
text_model_lora_config:
  r: 2
  lora_alpha: 8
  target_modules:
  - k_proj
  - q_proj
  - linear_k
  - linear_q
  unfreeze_layers: []
audio_model_lora_config:
  r: 0
  lora_alpha: null
  target_modules: []
  unfreeze_layers: []
loss_config:
  loss_function: CrossEntropy
  kl_temperature: 2.0
  eot_loss_weight: 1.0
  teacher_model: null
  teacher_hears_audio: false
loss_mask_type: last_assistant
max_response_tokens: null
alignment_config:
  steps: 0
  batch_size: 16
  lr: 0.002
  frame_dropout: 0.1
  weight: 0.0
hint_config:
  enabled: false
  language: null
  lowercase: null
  template: null
  silence_secs: null
  context: null
  beams: null
  rescorer: null
  mute_if_empty: null
  trust: null
  drop_share: 0.2
  corrupt_share: 0.2
  corrupt_word_share: 0.15
hot_words_config:
  share: 0.0
  distractors: 20
quantization_config:
  mode: null
  bits: null
  group_size: null
train_dataset_args:
  max_samples: null
  max_audio_duration_secs: null
  shuffle: null
  shuffle_seed: null
train_augmentations: []
augmentation_variants: 0
text_only_share: 0.0
max_dropped_frames: 0
frame_dropout: 0.0
seed: 42
optimizer: adamw_torch
lr: 0.01
lr_scheduler: cosine
lr_scheduler_kwargs: {}
lr_warmup_steps: 0.0
weight_decay: 0.0
max_grad_norm: 1.0
eval_sets: []
data_sets: []
eval_dataset_args:
  max_samples: null
  max_audio_duration_secs: null
  shuffle: null
  shuffle_seed: null
eval_augmentations: []
max_skipped_share: 0.1
eval_batch_size: 16
eval_max_tokens: 256
eval_temperature: 0.0
eval_references: []
eval_judge:
  model: null
  server_url: null
  max_tokens: null
  options: {}
eval_turns: last_assistant
group_by: null
loop_guard_tokens: 0
ctc_guide: 0.0
constrain: false
train_sets:
- name: SAMPLE/packed
  weight: 1.0
  loss_function: null
  text_only: false
val_sets: []
val_dataset_args:
  max_samples: null
  max_audio_duration_secs: null
  shuffle: null
  shuffle_seed: null
num_workers: 0
cache_dir: null
cache_max_gb: 0.0
batch_size: 8
grad_accum_steps: 1
max_batch_tokens: null
max_steps: 4
num_epochs: 1.0
val_batch_size: null
use_fsdp: false
backend: auto
num_processes: null
fsdp_shard_size: null
device: cpu
gradient_checkpointing: false
torch_compile: false
exp_name: null
output_dir: SAMPLE/run
do_train: true
do_eval: true
eval_on_start: false
val_steps: 0.25
save_steps: 2.0
save_total_limit: 3
logging_steps: 1.0
report_logs_to: []
run_tags: []
log_model_artifact: false
profile_steps: 0
resume: false
resume_from_load_dir: false
