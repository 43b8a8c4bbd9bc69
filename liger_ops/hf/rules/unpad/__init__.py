"""Has a model tell its decoder which outputs it reads, so that the padding can be removed."""
