"""dyt where tanh is nearly linear and where it saturates, in which a plain formula cancels."""

import pytest
import torch

import liger_ops
from tests.support.checks import run, widen


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_each_element_keeps_its_digits(dtype, kernels, device):
    sizes = torch.logspace(-4, 1, 256, device=device)
    x, alpha = torch.stack((sizes, -sizes)).to(dtype), torch.full((1,), 0.75, device=device)
    # A large gradient keeps the slope of a saturated tanh within fp16's range.
    upstream = torch.full_like(x, 2.0**12)
    ours = run(liger_ops.dyt, {"x": x, "alpha": alpha}, [upstream], ["x"])
    z = 0.75 * widen(x)
    truth = {"result 0": z.tanh(), "gradient of x": widen(upstream) * 0.75 / z.cosh() ** 2}
    for name, value in truth.items():
        tolerance = max(torch.finfo(dtype).eps, 4e-6)
        torch.testing.assert_close(widen(ours[name]), value, rtol=tolerance, atol=0)
