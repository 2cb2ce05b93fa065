# Fine-tune a published audio LLM on your own recordings. docs/finetuning.md goes from here to a served model.
#   ultravox train --config_path configs/finetune.yaml --model_load_dir Qwen/Qwen3-ASR-0.6B-hf --train_sets data/train.jsonl
exp_name: finetune

# The projector always trains. The encoder stays frozen, so that its frames are computed once and cached.
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj, o_proj]}

batch_size: 8
num_epochs: 3
lr: 2e-4
projector_lr: 5e-5  # it is trained already, and all its weights move
lr_warmup_steps: 0.05
eval_on_start: true
