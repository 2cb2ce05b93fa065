"""Writes replies: one scheduler, one store of keys and values, and a padded fallback."""
