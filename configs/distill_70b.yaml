# Distil Llama 3.3 70B onto whisper-large-v3-turbo, sharded over 8 GPUs of 80 GB. It takes the 1B recipe's data.
#   ultravox train --config_path configs/base.yaml configs/distill_1b.yaml configs/distill_70b.yaml --resume
exp_name: distill-70b
text_model: meta-llama/Llama-3.3-70B-Instruct

use_fsdp: true
# Each step gathers the whole LLM twice, whatever its batch. With fewer rows, the GPUs would wait for that.
batch_size: 16
# Compiled layers fit as they are. With these, the run fits where compiling fails, too.
gradient_checkpointing: true
keep_products: true
