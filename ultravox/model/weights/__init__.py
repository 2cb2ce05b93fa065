"""Where weights come from, and how they are held: backbones, LoRA, and quantized and stored formats."""
