"""The machine that a command runs on: devices, ranks and durable files."""
