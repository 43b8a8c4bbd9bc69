"""Holds `patch`'s report to what a training step really ran."""

import contextlib

import torch

import liger_ops

from ..steps import ATTENTION, FUSED_LOSS, kinds, public_ops
from .batches import REAL_TOKENS

# An RMS norm may run as a part of these.
WITH_RMS_NORM = {"rms_norm", "fused_add_rms_norm", "qk_norm_rope"}


@contextlib.contextmanager
def modules_that_run(model):
    """Gives a set that collects their paths. Hooks change what a patched model does."""
    paths = set()
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, p=path: paths.add(p)))
        yield paths


def _got_no_padding(calls):
    tensors = (x for _, args, _, _ in calls for x in args if isinstance(x, torch.Tensor))
    return any(x.dim() > 2 and x.shape[0] == 1 and REAL_TOKENS in x.shape for x in tensors)


def assert_report_is_true(report, batch_name, output, calls, paths):
    """`calls` are a `Recorder`'s, and `paths` are of the stock modules that ran on this batch."""
    ops = public_ops(call[0].overloadpacket.__name__ for call in calls)
    replaced = [entry for entry in report.replaced if entry.path in paths]
    claimed = {entry: entry.detail.split()[0].rstrip(",;") for entry in replaced}
    # Such a module has two branches, and its config may choose the one that was left.
    also_left = {(entry.kind, entry.path) for entry in report.left}
    for entry, op in claimed.items():
        if (entry.kind, entry.path) in also_left:
            continue
        if op in liger_ops.__all__ and (op != ATTENTION or batch_name == "right-padded"):
            assert ops & (WITH_RMS_NORM if op == "rms_norm" else {op}), f"{entry} did not run"
    is_fused = FUSED_LOSS in claimed.values()
    assert is_fused == (output.logits is None), f"the head is not as reported:\n{report}"
    assert "loss_head" in kinds((*replaced, *report.left)), "the head is left, and not reported"
    if batch_name == "right-padded" and is_fused:
        assert _got_no_padding(calls) == ("unpad" in kinds(replaced)), "unpad is not as reported"
