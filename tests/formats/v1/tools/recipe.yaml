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
chat_template_kwargs:
  tool_listing: names
constrain: true
hint_config:
  enabled: true
  language: en
  context: tools
  mute_if_empty: true
  lowercase: true
  silence_secs: 1.5
max_steps: 86
save_steps: 80
train_sets:
- SAMPLE/tools/train.jsonl
