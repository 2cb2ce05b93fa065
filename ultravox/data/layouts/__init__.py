"""Maps a row's columns, ours or another trainer's, to those that a conversation is made from."""
