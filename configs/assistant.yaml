# Teach an LLM to answer speech as it answers text, on a CPU. `prepare respond` writes its rows; see docs/assistant.md.
#   ultravox train --config_path configs/assistant.yaml --train_sets data/assistant/train.jsonl
text_model: HuggingFaceTB/SmolLM2-360M-Instruct
audio_model: openai/whisper-base
projector_hidden_size: 1024

# The LLM stays frozen, so it forgets nothing. It reads the hint as the user's own words, after the clip.
hint_config: {enabled: true, template: "\n{hint}", drop_share: 0, corrupt_share: 0.1}
loss_config: {loss_function: KL_Divergence}
max_response_tokens: 20

train_augmentations:
  - {name: pitch, semitones: [-4, 4], p: 0.7}
  - {name: reverb, p: 0.5}
  - {name: household_noise, snr_db: [0, 25], p: 0.6}
augmentation_variants: 1
max_dropped_frames: 7
frame_dropout: 0.1

# A warm start would learn a few hundred requests by heart. With hours of speech, add hinted.yaml's alignment_config.

batch_size: 4
max_steps: 100
lr: 1e-3
lr_warmup_steps: 5
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
