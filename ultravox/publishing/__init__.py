"""Writes models for others to load."""
