"""The batches that every family takes, all of two rows that are longer than any window."""

import torch

from ..families import batch, labelled_positions


def _padded(*rows, labels="real pairs"):
    """Takes each row's mask, with "#" for a real token, and one of `families.LABELS`."""
    mask = torch.tensor([[mark == "#" for mark in row] for row in rows])
    ids = batch(length=mask.shape[1])["input_ids"] * mask
    return {
        "input_ids": ids,
        "labels": ids.where(labelled_positions(mask, labels), -100),
        "attention_mask": mask.long(),
        "use_cache": False,
    }


BATCHES = {
    "plain": {**batch(), "use_cache": False},
    "cached": batch(),
    "right-padded": _padded("############", "#######....."),
    "left-padded": _padded(".###########", "....########"),
    # The standard collators label a row's first token, which padding then predicts.
    "left-collated": _padded(".###########", "....########", labels="real tokens"),
    "all-scored": _padded("#########...", "..##########", labels="every position"),
    "packed": batch("packed"),
}
# No other size in a model is this number, so an op that gets it has seen no padding.
REAL_TOKENS = int(BATCHES["right-padded"]["attention_mask"].sum())
# The batches that one trace serves, since they differ only in their values.
TRACES = {
    "plain": ["plain"],
    "cached": ["cached"],
    "padded": ["right-padded", "left-padded", "left-collated", "all-scored"],
    "packed": ["packed"],
}


def batches_for(config):
    """A balancing loss can keep the padding in the layers, so its families also run without it."""
    if not getattr(config, "output_router_logits", False):
        return BATCHES
    return {
        **BATCHES,
        **{
            f"{name}-unbalanced": {**BATCHES[name], "output_router_logits": False}
            for name in ("right-padded", "left-collated")
        },
    }
