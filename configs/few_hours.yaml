# Learn an open vocabulary from a few hours of transcribed speech, on a CPU. It needs no other file.
#   ultravox train --config_path configs/few_hours.yaml --train_sets data/train.jsonl
text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: openai/whisper-small
projector_hidden_size: 1024
stack_factor: 5

# First the projector learns to write the LLM's own embeddings of the words. Then the LLM learns to read them.
alignment_config: {steps: 750, batch_size: 16, lr: 2e-3, frame_dropout: 0.15, weight: 0.3}
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj]}

# These vary the audio. Without them the projector would memorise so little speech, and the LLM would never meet a
# misheard word.
train_augmentations: [{name: speed, rate: [0.88, 1.12]}]
augmentation_variants: 2
max_dropped_frames: 7
frame_dropout: 0.2

# CTC keeps a transcript in step with the audio, where a small LLM would skip words or run on.
ctc_guide: 1.5

# This ends a reply that has looped for 64 tokens. Set it to 0 if right replies may repeat themselves for so long.
loop_guard_tokens: 4

batch_size: 4
max_steps: 350  # for about four hours of speech; with more, raise this and alignment_config.steps
lr: 1e-3
lr_warmup_steps: 10
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.05}
