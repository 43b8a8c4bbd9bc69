"""Replays a decoder's compiled layers as CUDA graphs, where the host would limit a step.

Dynamo's guards still run in every call. Only the launches behind them are replayed.
"""
