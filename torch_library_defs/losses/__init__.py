"""The losses, and the sweep over blocks of logits that the fused ones share."""
