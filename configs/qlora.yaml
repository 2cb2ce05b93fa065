# LoRA on Llama 3.1 8B held in 4 bits, for one GPU of 24 GB. Add --use_fsdp to shard it.
#   ultravox train --config_path configs/qlora.yaml --train_sets data/train.jsonl
exp_name: qlora
text_model: meta-llama/Llama-3.1-8B-Instruct
audio_model: openai/whisper-large-v3-turbo
quantization_config: {mode: nf4}
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj]}

alignment_config: {steps: 600, weight: 0.3}
max_dropped_frames: 7

batch_size: 4
num_epochs: 2
lr: 3e-4
lr_warmup_steps: 20
