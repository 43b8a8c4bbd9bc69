"""Gives convolutions and recurrences their rows back, while the rest of a layer has no padding."""
