# A layer for commands.yaml, for few tools in loud noise: every row is voiced, and the LLM learns to mend Whisper's
# slips from the audio. A row costs about ten times what a typed one does. See docs/commands.md.
#   ultravox train --config_path configs/commands.yaml configs/loud_rooms.yaml --train_sets voiced.jsonl
chat_template_kwargs: {tool_listing: names}
hint_config: {tool_spelling: false, template: "\nTranscript: {hint}", drop_share: 0.15, corrupt_share: 0.3}
augmentation_variants: 2
alignment_config: {steps: 400, weight: 0.3}
text_model_lora_config: {target_modules: [q_proj, k_proj, v_proj, o_proj, down_proj]}
batch_size: 4
num_epochs: 1.6
lr_warmup_steps: 10

train_augmentations:
  - {name: pitch, semitones: [-4, 4], p: 0.85}
  - {name: silence, before_secs: [0, 0.4], after_secs: [0.1, 0.5]}
  - {name: silence, before_secs: [0, 2.5], after_secs: [0.5, 4.5], p: 0.35}
  - {name: reverb, p: 0.6}
  - {name: equalizer, p: 0.8}
  - {name: household_noise, snr_db: [2, 25], p: 0.7}
  - {name: telephone_bandpass, p: 0.15}
  - {name: gain, gain_db: [-15, 3]}
