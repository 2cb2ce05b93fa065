# Learn English from a few hours of transcribed speech, on the frames of NVIDIA's Parakeet. It needs no other file.
#   ultravox train --config_path configs/parakeet.yaml --train_sets data/train.jsonl
text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: nvidia/parakeet-ctc-0.6b
projector_hidden_size: 1024
stack_factor: 1

# First the projector learns to write the LLM's own embeddings of the words. Then the LLM learns to read them.
alignment_config: {steps: 750, batch_size: 16, lr: 2e-3, frame_dropout: 0.15, weight: 0.3}
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj]}
frame_dropout: 0.2
# With --hint_config.enabled true, the LLM also reads the transcript of Parakeet's own CTC head. See docs/hints.md.
hint_config: {enabled: false, lowercase: true, trust: 12}  # lower the trust where Parakeet is poor on your speech
ctc_guide: 1.5
loop_guard_tokens: 4

batch_size: 4
max_steps: 350  # for about four hours of speech; with more, raise this and alignment_config.steps
lr: 1e-3
lr_warmup_steps: 10
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.05}
