"""On a GPU these tests run the kernels. On CPU, only those that ask for them do."""

import pytest
import torch

import liger_ops

pytest.register_assert_rewrite("hf.steps", "hf.table")


@pytest.fixture(autouse=True)
def _settings(request, device):
    torch.compiler.reset()
    quick = device.type == "cpu" and "kernels" not in request.fixturenames
    # cuDNN would run the vision towers' convolutions in TF32.
    with liger_ops.use_reference(quick), torch.backends.cudnn.flags(enabled=False):
        yield
