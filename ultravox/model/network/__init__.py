"""The config, the encoders, the projectors and the model that joins them to an LLM."""
