# The settings that the original Ultravox trainer lays under every recipe. Here you name them yourself:
#   ultravox train --config_path configs/base.yaml RECIPE.yaml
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
