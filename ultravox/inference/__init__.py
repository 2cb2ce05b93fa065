"""Generation, shared by every command that has a model answer."""
