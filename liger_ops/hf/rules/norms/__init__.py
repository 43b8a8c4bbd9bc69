"""Runs norms as ops, and fuses a residual sum into the RMS norm that follows it."""
