"""From files to tokenized examples: sources, conversations, the mix, audio and augmentation."""
