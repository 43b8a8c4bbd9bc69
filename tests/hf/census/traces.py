"""A model's training steps under Dynamo, and the places at which its graph breaks."""

import re
from typing import NamedTuple
from unittest import mock

import torch

PLACE = re.compile(r"Graph break.* in user code at (\S+)")


class Trace(NamedTuple):
    steps: dict
    """By the name of a batch."""
    breaks: set
    """Each as "file:line". Dynamo's own count has a break again for each frame around it."""


def _no_guards(guards):
    """Each trace gets batches of one shape only, and guards take a fifth of its time."""
    return [False] * len(guards)


def trace(model, take_steps, fullgraph):
    """`take_steps(call)` gives the steps."""
    torch.compiler.reset()
    options = {"guard_filter_fn": _no_guards} if fullgraph else None
    call = torch.compile(model, backend="eager", fullgraph=fullgraph, options=options)
    with mock.patch("torch._dynamo.symbolic_convert.graph_break_log") as log:
        steps = take_steps(call)
    logged = (entry.args for entry in log.debug.call_args_list)
    messages = (text % tuple(values) if values else text for text, *values in logged)
    return Trace(steps, {place for message in messages for place in PLACE.findall(message)})
