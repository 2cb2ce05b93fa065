"""A training run. Start at run.py, which names its phases, and step.py, which holds one step."""
