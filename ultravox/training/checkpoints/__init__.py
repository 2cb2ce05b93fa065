"""The run folder, and what is saved in it and restored from it."""
