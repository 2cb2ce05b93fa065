"""Each file format, read as numbered rows of named values."""
