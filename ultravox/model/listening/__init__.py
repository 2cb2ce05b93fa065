"""From a clip to a heard clip: Whisper's hints, and hot words."""
