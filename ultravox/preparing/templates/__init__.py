"""Home Assistant's sentence templates, and the rows that `expand` draws from them."""
