# A small model that trains on a CPU, for a small vocabulary such as commands or digits.
#   ultravox train --config_path configs/small.yaml --train_sets data/train.jsonl --num_epochs 6
text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: openai/whisper-tiny
projector_hidden_size: 1024

# The projector joins 8 frames into a token. Shifting the frames keeps it from memorising clips.
max_dropped_frames: 7

# The warm start takes a third as many steps as the run, and each costs far less than a normal one.
alignment_config: {steps: 0.33, weight: 0.3}

# A small LLM may lose its place and loop. This ends a reply that has looped for 128 tokens, and drops its repeats.
loop_guard_tokens: 8

batch_size: 8
lr: 2e-3
lr_warmup_steps: 10
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
