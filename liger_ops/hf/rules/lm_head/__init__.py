"""Runs the output projection and its cross entropy as one op, without building the logits."""
