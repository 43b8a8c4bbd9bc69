"""Without the internals behind the eager shortcut or the launcher, the public routes serve."""

import pytest
import torch

from tests.support.checks import check
from tests.support.fresh_process import python
from tests.support.inputs import Maker
from tests.support.op_table import OPS, each_op
from torch_library_defs.core import torch_internals

CHECK_EVERY_OP = """
import importlib.util, sys, torch

# They are missing only while our file looks for them, since torch needs them itself.
missing = [name.rpartition(".") for name in sys.argv[1:]]
kept = [(eval(owner), name, vars(eval(owner)).get(name)) for owner, _, name in missing]
for owner, name, value in kept:
    if value is not None:
        delattr(owner, name)
path = "torch_library_defs/core/torch_internals"
spec = importlib.util.spec_from_file_location(path.replace("/", "."), f"{path}.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
for owner, name, value in kept:
    if value is not None:
        setattr(owner, name, value)

import liger_ops
from tests.support.checks import check
from tests.support.inputs import Maker
from tests.support.op_table import OPS

device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
for op in OPS:
    check(op, op.sample(Maker(device), seq=3))
    print(op.name)
x = torch.ones(2, 4, device=device, requires_grad=True)
print(type(liger_ops.rms_norm(x).grad_fn).__name__)
"""
INTERNALS = [
    "torch._disable_dynamo",
    "torch._C._any_requires_grad",
    "torch._C._after_autograd_keyset",
    "torch._C._cuda_getDevice",
    "torch._C._cuda_getCurrentRawStream",
]


def test_this_torch_takes_the_shortcut(device):
    x = torch.ones(2, 4, device=device, requires_grad=True)
    assert torch_internals.DISPATCHER is not None
    assert type(torch.ops.liger.rms_norm(x).grad_fn).__name__ == "LigerRmsNormBackward"


def test_every_op_is_right_without_torchs_internals():
    *checked, node = python(CHECK_EVERY_OP, *INTERNALS).split()
    assert checked == [op.name for op in OPS]
    assert node.startswith("GeneratedBackwardFor_liger_rms_norm")


COMPILE_THROUGH_THE_JIT = """
import sys, warnings
from types import SimpleNamespace
import torch, triton
from triton.backends.compiler import GPUTarget

launched = set()
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *args: launched.add(metadata.name),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda *args: (0, 0, 32, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
)
from tests.support.checks import run
from tests.support.inputs import Maker
from tests.support.op_table import OP
from tests.support.profiles import PROFILES
import liger_ops
from liger_ops.kernels.runtime import launch

del launch.Kernel.compile
liger_ops.enable_triton("cpu", PROFILES["sm_90"])
with warnings.catch_warnings(record=True) as caught:
    for name, dtype in [("layer_norm", torch.float64), ("rope", torch.bfloat16)]:
        run(OP[name].function, OP[name].sample(Maker("cpu", dtype), batch=1, seq=1))
print(sum("go through its JIT" in str(found.message) for found in caught), *sorted(launched))
"""


def test_the_jit_takes_over_with_one_warning():
    """On a stand-in driver: the kernels are compiled, and their launches only noted."""
    pytest.importorskip("triton")
    assert python(COMPILE_THROUGH_THE_JIT, TRITON_INTERPRET=None).split() == [
        "1",
        "liger_norms_backward_held",
        "liger_norms_forward_held",
        "liger_rotary_rope_rotate",
        "liger_runtime_partial_sums_add_up",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@each_op()
def test_every_op_is_right_through_the_jit(op, dtype, kernels, device, monkeypatch):
    from liger_ops.kernels.runtime import launch

    if op.uses_matrix_units and dtype is torch.float64:
        pytest.skip("it has no float64 kernel")

    def changed_signature(*args):
        raise TypeError("function takes exactly 14 arguments")

    monkeypatch.setattr(launch._Variant, "launch", changed_signature)
    monkeypatch.setattr(launch, "_through_jit", False)
    with pytest.warns(UserWarning, match="go through its JIT"):
        check(op, op.sample(Maker(device, dtype)))
    # The JIT makes a constant of a stride or a size of 1.
    check(op, op.sample(Maker(device, dtype, layouts=["heads"]), batch=1, seq=3))
