"""Messages, chat templates, replies and tool calls."""
