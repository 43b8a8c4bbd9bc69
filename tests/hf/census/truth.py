"""Holds `patch`'s report to what a training step really ran."""

import contextlib
import re

import torch

import liger_ops

from ..steps import ATTENTION, FUSED_LOSS, kinds, public_ops
from .batches import REAL_TOKENS

# An RMS norm may run as a part of these.
WITH_RMS_NORM = {"rms_norm", "fused_add_rms_norm", "qk_norm_rope"}
# These get the weight of the module that they replace, which tells one module from another.
TAKE_THE_WEIGHT = {"rms_norm", "gated_rms_norm", "layer_norm", "embedding", "moe_experts"}
# Other batches give `attention` and `unpad` nothing to do, or reasons to do nothing.
UNEVEN = {"right-padded", "right-padded-unbalanced"}
FALLBACK = re.compile(r"patch: the stock code runs for (.*?)(, because|$)", re.DOTALL)


@contextlib.contextmanager
def modules_that_run(model):
    """Gives a set that collects their paths. Hooks change what a patched model does."""
    paths = set()
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, p=path: paths.add(p)))
        yield paths


def kinds_warned_of(warnings):
    """The kinds for which a patched model has said that the stock code runs."""
    matches = (FALLBACK.match(str(warning.message)) for warning in warnings)
    return {word for match in matches if match for word in re.findall(r"\w+", match[1])}


def assert_head_is_as_reported(report, output):
    is_replaced = "loss_head" in kinds(report.replaced)
    assert is_replaced == (output.logits is None), f"the head is not as reported:\n{report}"
    assert is_replaced or "loss_head" in kinds(report.left), f"the head is not listed:\n{report}"


def idle_entries(model, report, batch_name, calls, paths):
    """The entries that are listed as replaced, and whose modules ran the stock code.

    `calls` are a `Recorder`'s, and `paths` are of the stock modules that ran on this batch.
    """
    ops = public_ops(call[0].overloadpacket.__name__ for call in calls)
    operands = [x for _, args, _, _ in calls for x in args if isinstance(x, torch.Tensor)]
    addresses = {x.data_ptr() for x in operands}

    def ran(entry):
        op = entry.detail.split()[0].rstrip(",;")
        if entry.kind == "unpad":
            unpadded = (
                x.dim() > 2 and x.shape[0] == 1 and REAL_TOKENS in x.shape for x in operands
            )
            return batch_name not in UNEVEN or FUSED_LOSS not in ops or any(unpadded)
        if op not in liger_ops.__all__ or (op == ATTENTION and batch_name not in UNEVEN):
            return True
        weights = {p.data_ptr() for p in model.get_submodule(entry.path).parameters(recurse=False)}
        if op in TAKE_THE_WEIGHT and weights:
            return bool(weights & addresses)
        return bool(ops & (WITH_RMS_NORM if op == "rms_norm" else {op}))

    # Such a module has two branches, and its config may choose the one that was left.
    also_left = {(entry.kind, entry.path) for entry in report.left}
    return {
        entry
        for entry in report.replaced
        if entry.path in paths and (entry.kind, entry.path) not in also_left and not ran(entry)
    }
