"""Runs rotary functions as ops, fused with the per-head norms that come before them."""
