# Prepare a trained small model for `export --quantize int4`, by distillation from its unquantized self.
# If the model has LoRA, start from an `export` of it.
#   ultravox train --config_path configs/qad_small.yaml --model_load_dir runs/small --train_sets data/train.jsonl
quantization_config: {mode: qat, bits: 4, group_size: 32}
# The teacher is the trained model itself, so that it gives the replies that cross-entropy taught.
loss_config: {loss_function: KL_Divergence, teacher_hears_audio: true, kl_temperature: 1, eot_loss_weight: 0}
text_model_lora_config:
  r: 16
  lora_alpha: 16
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

max_dropped_frames: 7
batch_size: 16
max_steps: 60
lr: 5e-4
lr_warmup_steps: 5
