# Makes clean recordings sound like phone calls. Name it after another recipe. Random augmentation cannot be cached, so
# unless that recipe sets augmentation_variants, the encoder then runs at every step, in the warm start too.
#   ultravox train --config_path configs/few_hours.yaml configs/telephone.yaml --train_sets data/train.jsonl
train_augmentations:
  - {name: gain, p: 0.5}
  - {name: pink_noise, snr_db: [15, 35], p: 0.5}
  - {name: telephone_bandpass, p: 0.8}
  - 8kHz_resample
  - {name: mulaw, p: 0.5}
  - {name: codec, kbps: [8, 24], p: 0.3}

# Remove these if eval_sets are real calls.
eval_augmentations: [telephone_bandpass, 8kHz_resample, mulaw]
