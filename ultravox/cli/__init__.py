"""Reads settings from flags and YAML files, and reports to the terminal. Imports no heavy library."""
