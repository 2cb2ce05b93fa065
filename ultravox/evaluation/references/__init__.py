"""Stock models that ours is compared with, and that label data: a whole Whisper, and an LLM that reads text."""
