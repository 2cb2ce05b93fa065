"""Times scenarios against a plain baseline."""
