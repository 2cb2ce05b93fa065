"""Rows become examples, and examples become the passes of a step."""
