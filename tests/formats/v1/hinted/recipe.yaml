text_model: SAMPLE/backbones/llm
audio_model: SAMPLE/backbones/whisper
projector_hidden_size: 32
data_type: float32
device: cpu
num_workers: 0
cache_max_gb: 0
batch_size: 5
lr: 0.01
lr_scheduler: constant
text_model_lora_config:
  r: 8
  target_modules:
  - v_proj
  - down_proj
hint_config:
  enabled: true
  lowercase: true
  beams: 4
  rescorer: SAMPLE/backbones/llm
  trust: 5
  silence_secs: 1.5
  drop_share: 0.3
  corrupt_share: 0.6
  corrupt_word_share: 0.8
hot_words_config:
  share: 0.5
  distractors: 2
max_dropped_frames: 3
max_steps: 66
save_steps: 60
train_sets:
- SAMPLE/hinted/train.jsonl
