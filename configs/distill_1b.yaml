# Distil Llama 3.2 1B onto whisper-large-v3-turbo, on one GPU. The data is streamed from the Hub.
#   ultravox train --config_path configs/base.yaml configs/distill_1b.yaml
exp_name: distill-1b
text_model: meta-llama/Llama-3.2-1B-Instruct
audio_model: openai/whisper-large-v3-turbo

# Continuations teach the LLM to act on speech, and transcripts keep it exact.
train_sets:
  - librispeech-clean-continuation
  - librispeech-clean-transcription
  - commonvoice-en-continuation
  - commonvoice-en-transcription
val_sets: [librispeech-clean-continuation]
eval_sets: [librispeech-clean-transcription]
eval_dataset_args: {max_samples: null}  # the whole test set, as published scores are

batch_size: 32
