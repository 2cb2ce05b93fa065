"""The tasks of `prepare`, which check and make training data."""
