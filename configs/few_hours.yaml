text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: openai/whisper-small
projector_hidden_size: 1024
alignment_config: {steps: 450, batch_size: 16, lr: 2e-3, weight: 0.3}
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj]}
max_dropped_frames: 7
frame_dropout: 0.2
batch_size: 4
max_steps: 300
lr: 1e-3
lr_warmup_steps: 10
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.05}
