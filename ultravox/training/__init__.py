"""The trainer, its packed forward, caches, sharding and checkpoints."""
