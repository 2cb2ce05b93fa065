text_model: SAMPLE/backbones/llm
audio_model: SAMPLE/backbones/whisper
projector_hidden_size: 128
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
alignment_config:
  steps: 600
  batch_size: 5
  lr: 0.01
  weight: 1.0
  frame_dropout: 0
stack_factor: 2
ctc_guide: 0.5
loop_guard_tokens: 1
frame_dropout: 0.1
max_steps: 46
save_steps: 40
train_sets:
- SAMPLE/guided/train.jsonl
