# Distil Llama 3.1 8B on one TPU host. It takes the 1B recipe's data; see docs/scaling.md for the environment.
#   ultravox train --config_path configs/base.yaml configs/distill_1b.yaml configs/tpu.yaml
exp_name: tpu
text_model: meta-llama/Llama-3.1-8B-Instruct

backend: xla
batch_size: 32  # over all devices
eval_sets: []  # XLA does not generate; score the saved model with `evaluate`
