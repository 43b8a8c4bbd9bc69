"""Runs RMS, gated and layer norms as ops, and fuses a residual sum into the RMS norm after it."""
