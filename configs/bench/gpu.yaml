# Distillation with random weights in the shapes of Llama 3.1 8B and whisper-large-v3-turbo.
# Needs one GPU, torch and transformers, and downloads nothing. QLoRA needs peft and bitsandbytes too.
defaults:
  synthetic: true
  device: cuda
  data_type: bfloat16
  batch_size: 16
  rows: 640
  num_epochs: 2
  text_config:
    model_type: llama
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 131072
  audio_config:
    model_type: whisper
    num_mel_bins: 128
    d_model: 1280
    encoder_layers: 32
    encoder_attention_heads: 20
    encoder_ffn_dim: 5120

scenarios:
  - {name: baseline, path: baseline, rows: 240}
  - {name: baseline compiled, path: baseline, rows: 240, torch_compile: true}
  - {name: fast, torch_compile: true}
  - {name: fast uncached, torch_compile: true, cache: false, rows: 320}
  - {name: fast eager, rows: 320}
  - {name: QLoRA, qlora_rank: 16, rows: 160}
  - {name: warm start, job: warm_start, rows: 320}
  - {name: generation by transformers, path: baseline, job: generate, rows: 48}
  - {name: generation, job: generate, rows: 96, torch_compile: true}
