"""Runs attention as `varlen_attention` when the decoder hands down a `DocumentMask`."""
