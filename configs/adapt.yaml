# Adapt a published Ultravox checkpoint to your own recordings. At the end it prints, before and after, the WER and
# the distillation loss on another prompt. If that loss has risen much, the model has lost some of its chat ability.
# It takes the files of `prepare split`, and replies from the checkpoint's own LLM:
#   ultravox prepare respond --input data/validation.jsonl --output data/chat.jsonl --continuation \
#     --model meta-llama/Llama-3.2-1B-Instruct
#   ultravox train --config_path configs/adapt.yaml
exp_name: adapt
model_load_dir: fixie-ai/ultravox-v0_5-llama-3_2-1b

train_sets: [data/train.jsonl]
val_sets: [{name: data/chat.jsonl, loss_function: KL_Divergence}]
eval_sets: [data/test.jsonl]
eval_on_start: true

# Only the projector trains, and gently, so the LLM's own answers to text cannot change.
max_dropped_frames: 7
batch_size: 8
num_epochs: 1
lr: 1e-4
lr_warmup_steps: 0.05
