exp_name: every-key
model_type: ultravox
data_type: bfloat16
projector_hidden_size: 4096
stack_factor: 8
projector_ln_mid: true
audio_latency_block_size: 100
chat_template: "{% for m in messages %}{{ m.content }}{% endfor %}"
chat_template_kwargs: {enable_thinking: false}
model_load_dir: null
text_model_lora_config: {r: 8, lora_alpha: 8, target_modules: [q_proj, k_proj], unfreeze_layers: []}
audio_model_lora_config: {r: 0, unfreeze_layers: ["layers.31"]}
loss_config: {loss_function: "KL_Divergence", kl_temperature: 2, eot_loss_weight: 1, teacher_model: null}
loss_mask_type: last_assistant
max_response_tokens: 50
alignment_config: {steps: 0}
quantization_config: null
data_sets:
  - name: my-calls
    base: peoplespeech
    path: fixie-ai/peoples_speech
    subset: clean
    splits: [{name: train, split: train, num_samples: 1000}]
    audio_field: audio
    user_template: "{{ task }}: <|audio|>"
    user_template_args: {task: Summarise}
    assistant_template: "{{ text_proc.format_asr_text(text) }}"
    transcript_template: "{{ text }}"
    system_prompt_template: Be brief.
    eval_config: {metric: wer, args: {lang_id: en}}
train_sets:
  - {name: my-calls, weight: 2, loss_function: ce}
  - name: commonvoice-sv-continuation
val_sets: [{name: peoplespeech}, kathbath-hi-transcription]
eval_sets: [{name: covost2-zh-en}, fleurs-hi_in-transcription]
train_dataset_args: {max_samples: -1, max_audio_duration_secs: 16, shuffle: true, shuffle_seed: 1}
val_dataset_args: {max_samples: 64}
eval_dataset_args: {max_samples: 2000}
train_augmentations: [{name: gain, p: 0.5}, white_noise, pink_noise, 8kHz_resample, telephone_bandpass, mulaw, alaw]
eval_augmentations: [{name: white_noise, snr_db: 10}]
num_workers: 8
cache_dir: cache
batch_size: 4
grad_accum_steps: 2
max_batch_tokens: 4096
max_steps: -1
num_epochs: 1
val_batch_size: 4
eval_batch_size: 16
eval_max_tokens: 512
eval_temperature: 0
seed: 42
optimizer: adamw_torch
lr: 2e-3
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
lr_warmup_steps: 1000
weight_decay: 0
max_grad_norm: 1
use_fsdp: true
backend: fsdp
num_processes: 8
device: cuda
gradient_checkpointing: true
output_dir: runs/every-key
do_train: true
do_eval: true
val_steps: 0.05
save_steps: 0.25
logging_steps: 100
report_logs_to: [wandb, tensorboard]
run_tags: [recipe]
resume: false
resume_from_load_dir: false
