"""The memory, size and time of a run, from configs and a sample of its rows."""
