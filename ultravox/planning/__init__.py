"""The memory and size of a run, from configs alone."""
