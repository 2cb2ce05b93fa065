# NF4 with LoRA on two FSDP ranks, against Hugging Face's FSDP-QLoRA recipe. Run it from the checkout.
defaults:
  config_path: configs/small.yaml
  train_sets: ultravox/data/demo_corpus/train.jsonl
  train_dataset_args: {max_samples: 96}
  quantization_config: {mode: nf4}
  text_model_lora_config: {r: 16, target_modules: [q_proj, k_proj, v_proj]}
  alignment_config: {steps: 0}
  use_fsdp: true
  batch_size: 16
  num_epochs: 2
  # The baseline has no schedule and no clipping; without them the two final losses agree.
  lr: 2e-4
  lr_scheduler: constant
  lr_scheduler_kwargs: null
  lr_warmup_steps: 0
  max_grad_norm: 0

matrix:
  path: [baseline, fast]
