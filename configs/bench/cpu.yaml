# Distillation of the small recipe on the demo corpus. Run it from the checkout, or name your own train_sets.
defaults:
  config_path: configs/small.yaml
  train_sets: ultravox/data/demo_corpus/train.jsonl
  train_dataset_args: {max_samples: 48}
  loss_config: {loss_function: KL_Divergence}
  alignment_config: {steps: 0}
  batch_size: 16
  num_epochs: 2
  # The baseline has no schedule and no clipping; without them the two final losses agree.
  lr_scheduler: constant
  lr_scheduler_kwargs: null
  lr_warmup_steps: 0
  max_grad_norm: 0

matrix:
  path: [baseline, fast]
