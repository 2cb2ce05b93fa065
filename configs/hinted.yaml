# Start from Whisper's own transcripts, and learn to mend them from the audio, on a CPU. See docs/hints.md.
#   ultravox train --config_path configs/hinted.yaml --train_sets data/train.jsonl
text_model: HuggingFaceTB/SmolLM2-135M-Instruct
audio_model: openai/whisper-base
projector_hidden_size: 1024
stack_factor: 6

# Remove lowercase if your transcripts have capitals and punctuation: the LLM copies best what is written like its reply.
hint_config:
  enabled: true
  lowercase: true
  beams: 6
  rescorer: HuggingFaceTB/SmolLM2-135M-Instruct  # it knows English; for another language, name an LLM that knows that
  trust: 5  # how firmly a transcript keeps to its hint; lower it where Whisper is poor on your speech
  drop_share: 0.35  # these clips get no hint in training, so that the model keeps listening
  corrupt_share: 0.05
hot_words_config: {share: 0.2, distractors: 20}

alignment_config: {steps: 800, batch_size: 16, lr: 2e-3, frame_dropout: 0.15, weight: 0.3}
text_model_lora_config: {r: 16, lora_alpha: 32, target_modules: [q_proj, k_proj, v_proj, o_proj]}
max_dropped_frames: 7
frame_dropout: 0.2
ctc_guide: 1.5  # for clips with no hint
loop_guard_tokens: 4

batch_size: 4
max_steps: 300  # for about four hours of speech; with more, raise this and alignment_config.steps
lr: 1e-3
lr_warmup_steps: 10
lr_scheduler: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.02}
