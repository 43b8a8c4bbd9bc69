"""Runs the lookup of `nn.Embedding` as the `embedding` op."""
