"""Importing this package teaches DTensor every op under `torch.ops.liger`.

The rules are dispatch handlers rather than sharding strategies. A strategy can only choose
placements, and a mean over all shards, a split vocabulary or a long rotary table needs more.
"""

from .registration import register_rules

__all__: list[str] = []

register_rules()
