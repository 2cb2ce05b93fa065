# Learn to turn spoken requests into tool calls, and to leave all other speech alone, on a CPU. See docs/commands.md.
#   ultravox train --config_path configs/commands.yaml --train_sets voiced.jsonl '{name: typed.jsonl, text_only: true}'
text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: openai/whisper-base
projector_hidden_size: 1024
stack_factor: 5  # ten tokens a second; with fewer, quick speech loses its short words

# The model learns its tools by heart, so the prompt need not list them.
chat_template_kwargs: {tool_listing: none}
constrain: true
loss_mask_type: all_assistant  # saying nothing after a result is learnt too

# A call that the model is unsure of is withheld. Held-out rows raise this limit.
min_confidence: 0.5
confidence_config: {held_out_share: 0.08}

# Whisper's transcript carries over to real voices and rooms, and says when nothing was said. Typed rows are written
# the same way, and cost a fraction of a voiced one, so they teach most of the task.
hint_config:
  enabled: true
  language: en  # that of your templates
  context: tools
  mute_if_empty: true
  lowercase: true
  tool_spelling: true
  for_typed_turns: true
  template: "> {hint}"
  silence_secs: 1.5  # most clips end in silence of their own
  # A few hundred clips cannot teach the LLM to go by the audio alone, and it would learn to guess.
  drop_share: 0
  corrupt_share: 0.1

# Two clean voices must stand for every speaker, room and microphone.
train_augmentations:
  - {name: pitch, semitones: [-4, 4], p: 0.85}
  - {name: silence, before_secs: [0, 0.4], after_secs: [0.1, 0.5]}
  # Long silences cost as much to encode as speech does, so only some clips get them.
  - {name: silence, before_secs: [0, 2.5], after_secs: [0.5, 4.5], p: 0.35}
  - {name: reverb, p: 0.6}
  - {name: equalizer, p: 0.8}
  - {name: household_noise, snr_db: [6, 30], p: 0.7}
  - {name: telephone_bandpass, p: 0.15}
  - {name: gain, gain_db: [-15, 3]}
augmentation_variants: 1
max_dropped_frames: 7
frame_dropout: 0.2

# The projector first learns the words, which is cheap, as the LLM does not run.
alignment_config: {steps: 200, batch_size: 16, lr: 2e-3, frame_dropout: 0.2}
text_model_lora_config:
  r: 16
  lora_alpha: 32
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

batch_size: 8
num_epochs: 1
lr: 1e-3
lr_warmup_steps: 15
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.03}
