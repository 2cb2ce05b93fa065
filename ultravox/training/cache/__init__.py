"""Outputs of frozen parts, kept on disk: whether to keep them, filling, and the store."""
