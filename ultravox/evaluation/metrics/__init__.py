"""The metrics, and how texts are normalised for them."""
