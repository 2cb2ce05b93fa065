"""Decoding audio, and the processor."""
