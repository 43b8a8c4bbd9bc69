"""On a GPU these tests run the kernels. On CPU, only those with the `kernels` fixture do."""

import pytest
import torch

import liger_ops

pytest.register_assert_rewrite("tests.hf.steps", "tests.hf.census")


@pytest.fixture(autouse=True)
def _settings(request, device):
    torch.compiler.reset()
    references = device.type == "cpu" and "kernels" not in request.fixturenames
    # cuDNN would run the vision towers' convolutions in TF32.
    with liger_ops.use_reference(references), torch.backends.cudnn.flags(enabled=False):
        yield
