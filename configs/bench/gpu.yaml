# Distillation with random weights in the shapes of Llama 3.1 8B and whisper-large-v3-turbo.
# Needs one GPU, torch and transformers, and downloads nothing.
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
  - {name: baseline, path: baseline}
  - {name: fast}
  - {name: fast in small passes, max_batch_tokens: 768}
  - {name: fast uncached, cache: false}
  - {name: fast compiled, torch_compile: true}
