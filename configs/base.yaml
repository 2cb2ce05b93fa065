# The settings that the original Ultravox trainer lays under every recipe. Here you name them yourself:
#   ultravox train --config_path configs/base.yaml RECIPE.yaml
# Unlike the original's base, this names no backbones, val_sets or eval_sets. docs/migrating.md lists those.
loss_config:
  loss_function: KL_Divergence

lr: 2e-3
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
lr_warmup_steps: 1000
batch_size: 4
max_steps: 10000

val_steps: 0.05
save_steps: 0.25

# The log counts the rows that these limits skip or cut.
train_dataset_args:
  max_audio_duration_secs: 16
max_response_tokens: 50

# Of each set. A public corpus has tens of thousands of rows to validate on, and a run validates many times.
val_dataset_args:
  max_samples: 256
  max_audio_duration_secs: 16
eval_dataset_args:
  max_samples: 2000
