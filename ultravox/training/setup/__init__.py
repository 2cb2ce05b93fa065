"""The settings, and all that is decided or refused before a run begins."""
