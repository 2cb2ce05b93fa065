"""What a run folder holds, for training and export alike."""
