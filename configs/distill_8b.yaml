# Distil Llama 3.1 8B onto whisper-large-v3-turbo, with a copy on each GPU. It takes the 1B recipe's data.
#   ultravox train --config_path configs/base.yaml configs/distill_1b.yaml configs/distill_8b.yaml
exp_name: distill-8b
text_model: meta-llama/Llama-3.1-8B-Instruct

backend: ddp
batch_size: 16
