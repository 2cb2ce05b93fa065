"""The fast way to run a model. It knows no loss, optimizer or run folder, so training and scoring share it."""
