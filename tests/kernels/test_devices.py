"""Profiles, opting in, and what the launcher hands to a device's compiler and driver."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import liger_ops
from liger_ops import DeviceProfile, devices
from tests.support.fresh_process import python
from tests.support.profiles import KB, PROFILES


@pytest.mark.parametrize(
    "change",
    [
        {"cores": 0},
        {"cores": 2.0},
        {"warp_size": 48},
        {"max_threads": 16},
        {"max_programs": 0},
        {"staging_bytes": -1},
        {"buffer_bytes": 192},
        {"buffer_margin": 85},
        {"launch_options": {"num_warps": 4}},
    ],
    ids=str,
)
def test_a_bad_profile_names_its_field(change):
    with pytest.raises(ValueError, match=f"DeviceProfile: {next(iter(change))} must"):
        DeviceProfile(**{"cores": 4, **change})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("xpu:0",), ValueError, "without an index"),
        ((torch.device("xpu"),), ValueError, "a type of device such as"),
        (("meta", PROFILES["xpu"]), ValueError, "got 'meta'"),
        (("npu",), ValueError, "no device type 'npu'; import the package"),
        (("mps",), ValueError, "no built-in profile"),
        (("xpu", {"cores": 4}), TypeError, "must be a DeviceProfile"),
    ],
)
def test_a_refused_opt_in_changes_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        liger_ops.enable_triton(*arguments)
    assert {liger_ops.implementation(name) for name in ("xpu", "mps", "meta")} == {"reference"}


def test_built_in_profiles_follow_the_device_properties(monkeypatch):
    gpu = SimpleNamespace(
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=227 * KB,
        major=9,
        warp_size=64,
    )
    monkeypatch.setattr(torch.version, "hip", None)
    assert vars(devices.BUILT_IN["cuda"](gpu)) == vars(PROFILES["sm_90"])
    monkeypatch.setattr(torch.version, "hip", "7.0")
    amd = devices.BUILT_IN["cuda"](gpu)
    assert (amd.cores, amd.warp_size, amd.max_threads, amd.bulk_prefetch) == (132, 64, 1024, False)
    xpu = devices.BUILT_IN["xpu"](SimpleNamespace(gpu_subslice_count=20, has_fp64=False))
    assert (xpu.cores, xpu.float64, xpu.launch_options) == (20, False, {"grf_mode": "large"})
    npu = devices.BUILT_IN["npu"](SimpleNamespace(vector_core_num=40))
    assert (npu.cores, npu.max_programs, npu.buffer_bytes) == (40, 40, 192 * KB)
    assert 0.8 <= npu.buffer_margin <= 0.9


def test_xpu_and_npu_run_the_references_until_asked():
    pytest.importorskip("triton")
    python("""
import torch, liger_ops
from liger_ops import devices
from torch_library_defs.core.op import OPS
torch.utils.rename_privateuse1_backend("npu")

def served(key):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return {op.name for op in OPS if has(f"liger::{op.name}", key)}

own = liger_ops.DeviceProfile.ascend(24)
for name, key, profile in [("xpu", "XPU", None), ("npu", "PrivateUse1", own)]:
    assert liger_ops.implementation(name) == "reference" and not served(key)
    liger_ops.enable_triton(name, profile)
    liger_ops.enable_triton(name, profile)
    assert liger_ops.implementation(name).startswith("triton")
    assert "rms_norm" in served(key) and served(key) == served("CUDA")
assert devices.profile_of(torch.device("npu", 1)) is own
""")


def test_references_serve_beside_a_triton_that_is_too_old():
    pytest.importorskip("triton")
    python("""
import triton
triton.__version__ = "3.2.0"
import pytest, torch, liger_ops
assert liger_ops.implementation("cuda") == "reference"
assert liger_ops.rms_norm(torch.full((2,), 3.0), eps=0.0).tolist() == [1, 1]
with pytest.raises(RuntimeError, match="needs Triton 3.6 or later; Triton is 3.2.0"):
    liger_ops.enable_triton("xpu")
""")


class StandInBinary:
    """What `triton.compile` returns, with the launches noted rather than run."""

    def __init__(self, source, target, options):
        self.signature, self.options, self.launches = source.signature, options, []
        self.metadata, self.n_regs = SimpleNamespace(shared=0), 128
        self.function, self.packed_metadata = "function", "metadata"

    def run(self, *args):
        self.launches.append(args)

    def __getitem__(self, grid):
        return lambda *args: self.run(*grid, *args)


def use_stand_in_driver(monkeypatch, launch):
    monkeypatch.setattr(launch, "INTERPRETING", False)
    monkeypatch.setattr(launch, "_variants", {})
    monkeypatch.setattr(launch, "current_cuda_device", lambda: 0)
    monkeypatch.setattr(launch, "current_cuda_stream", lambda _: "stream")


@pytest.fixture
def launch_on(monkeypatch):
    """Launches a norm's backward kernel twice on a stand-in driver, and returns the binary."""
    triton = pytest.importorskip("triton")
    from liger_ops.kernels.norms import backward as norm_backward
    from liger_ops.kernels.norms import plans
    from liger_ops.kernels.runtime import launch

    built = []

    def build(*args, **kwargs):
        built.append(StandInBinary(*args, **kwargs))
        return built[-1]

    monkeypatch.setattr(triton, "compile", build)
    use_stand_in_driver(monkeypatch, launch)

    def on(device, profile, width=1024):
        x, T = (torch.empty(2, width),), plans.backward(profile, width, 2, 2, 1)
        for rows in (10**6, 10**6 + 1):
            args = (x, None, x, None, x, None, rows, 1e-6, None)
            programs = norm_backward.held(torch.device(device), rows, args, T, "rms", None, 0, 0, 0)
        (binary,) = built
        assert [launch[:3] for launch in binary.launches] == [(programs, 1, 1)] * 2
        return binary

    return on


def test_nvidia_launches_the_programs_that_are_resident_at_once(launch_on):
    binary = launch_on("cuda:0", PROFILES["sm_90"], width=16384)
    assert binary.options["num_warps"] == 16 and binary.options["maxnreg"] == 128
    assert binary.launches[0][:6] == (132, 1, 1, "stream", "function", "metadata")
    assert binary.signature["eps"] == "fp64"


def test_xpu_is_compiled_for_the_large_register_file(launch_on):
    binary = launch_on("xpu", PROFILES["xpu"], width=16384)
    assert binary.options["grf_mode"] == "256" and "maxnreg" not in binary.options
    assert "stream" not in binary.launches[0]


def test_a_registered_profile_sets_the_options_the_grid_and_the_scalars(launch_on):
    binary = launch_on("mtia", replace(PROFILES["ascend"], launch_options={"multibuffer": False}))
    assert binary.options["multibuffer"] is False
    assert binary.launches[0][0] == 48
    assert binary.signature["eps"] == "fp32"


def test_two_threads_that_compile_one_kernel_share_the_variant_that_is_kept(monkeypatch):
    """Triton unloads a binary that is dropped, even while another thread launches it."""
    triton = pytest.importorskip("triton")
    from liger_ops.kernels.norms import backward as norm_backward
    from liger_ops.kernels.norms import plans
    from liger_ops.kernels.runtime import launch

    built, both_compiling = [], threading.Barrier(2)

    def build(*args, **kwargs):
        built.append(binary := StandInBinary(*args, **kwargs))
        both_compiling.wait(timeout=60)
        return binary

    monkeypatch.setattr(triton, "compile", build)
    use_stand_in_driver(monkeypatch, launch)
    x, T = (torch.empty(2, 64),), plans.backward(PROFILES["sm_90"], 64, 2, 2, 1)
    call = (torch.device("cuda:0"), 2, (x, None, x, None, x, None, 2, 1e-6, None), T)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: norm_backward.held(*call, "rms", None, 0, 0, 0), range(2)))
    (kept,) = launch._variants.values()
    assert len(built) == len(kept.compiled.launches) == 2
