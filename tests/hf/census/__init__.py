"""Every causal-LM family of the installed transformers, shrunk, stock against patched."""
