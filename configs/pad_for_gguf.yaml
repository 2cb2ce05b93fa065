# Accustom a trained model to llama.cpp, which pads every clip with silence to 30 s. Do this before a GGUF export.
#   ultravox train --config_path configs/pad_for_gguf.yaml --model_load_dir runs/mine --train_sets data/train.jsonl
pad_audio_to_30s: true
# The LLM must learn to look past the silence.
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj]}

max_dropped_frames: 7
batch_size: 4
max_steps: 200
lr: 1e-3
lr_warmup_steps: 10
