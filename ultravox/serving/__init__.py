"""`serve` and `demo`: OpenAI's API over a batch that requests join and leave, and a page that calls it."""
