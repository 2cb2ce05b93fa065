"""Compiling, flash attention and oneDNN."""
