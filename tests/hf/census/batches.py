"""The batches that every family takes, all of two rows that are longer than any window."""

import torch

from ..families import batch


def _padded(*rows, scores_padding=False):
    """Takes each row's mask, with "#" for a real token."""
    mask = torch.tensor([[mark == "#" for mark in row] for row in rows])
    ids = batch(length=mask.shape[1])["input_ids"] * mask
    scored = mask if scores_padding else mask & mask.roll(1, 1)
    return {
        "input_ids": ids,
        "labels": ids.where(scored, -100),
        "attention_mask": mask.long(),
        "use_cache": False,
    }


BATCHES = {
    "plain": {**batch(), "use_cache": False},
    "cached": batch(),
    "right-padded": _padded("############", "#######....."),
    "left-padded": _padded(".###########", "....########"),
    # The standard collators label a row's first token, which padding then predicts.
    "left-collated": _padded(".###########", "....########", scores_padding=True),
    "packed": batch("packed"),
}
# No other size in a model is this number, so an op that gets it has seen no padding.
REAL_TOKENS = int(BATCHES["right-padded"]["attention_mask"].sum())
# The batches that one trace serves, since they differ only in their values.
TRACES = {
    "plain": ["plain"],
    "padded": ["right-padded", "left-padded", "left-collated"],
    "packed": ["packed"],
}
