"""Loads a model, whole or sharded, and checks it."""
