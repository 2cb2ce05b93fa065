"""What is learnt: the module that returns the loss, the losses, validation and the CTC warm start."""
