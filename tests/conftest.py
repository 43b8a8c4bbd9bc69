"""The environment, markers and fixtures of every test.

With a GPU the tests run on it. Without one, the real kernels run on CPU tensors in Triton's
interpreter. LIGER_TEST_EXAMPLES sets the number of examples that each property draws.
"""

import gc
import logging
import os
import shutil
import sys
import tempfile
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()

# Triton reads this when a kernel is defined, so it must precede any import of Triton.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Every xdist worker would otherwise start a pool of compilers as large as the machine.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# cuBLAS may otherwise sum in 16 bits for some shapes and strides, and not for eager's.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
# Dynamo keeps millions of objects, which the collector would otherwise go through again and again.
gc.set_threshold(50_000)
# pytest would capture this logger too, and print hundreds of empty lines with each failure.
logging.getLogger("torch.__trace").disabled = True

settings.register_profile(
    "liger",
    max_examples=int(os.environ.get("LIGER_TEST_EXAMPLES", 4 if HAS_GPU else 12)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # On a GPU, each step of shrinking may compile kernels.
    phases=[Phase.explicit, Phase.generate] + ([] if HAS_GPU else [Phase.shrink]),
    report_multiple_bugs=False,
)
settings.load_profile("liger")

pytest.register_assert_rewrite("support.checks")


def pytest_configure(config):
    from torch._inductor import config as inductor  # imports Triton, so it cannot come earlier

    # Probing the CPU's vector instructions takes 15 s with a cold cache, and tests nothing of ours.
    inductor.cpp.vec_isa_ok = False
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    # Triton 3.6's interpreter gives this on every loop.
    config.addinivalue_line("filterwarnings", "ignore:Conversion of an array:DeprecationWarning")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        return
    # A warm cache can serve graphs traced from older definitions. Workers inherit this one.
    cache = tempfile.mkdtemp(prefix="liger-inductor-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one, or else the CPU."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def reference():
    """Run the PyTorch references during this test."""
    import liger_ops

    with liger_ops.use_reference():
        yield


@pytest.fixture
def kernels(device):
    """Skip this test unless tensors on `device` run the Triton kernels."""
    import liger_ops

    if liger_ops.implementation(device) == "reference":
        pytest.skip("Triton is not installed, or its interpreter is turned off")


@pytest.fixture(params=["reference", "kernels"])
def backend(request):
    """Run this test once through the references and once through the Triton kernels."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def without_inductor(monkeypatch):
    """For `compile=True`, whose patched classes hold the compiled functions."""
    compile_ = partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_(f, **rest))
    monkeypatch.setattr("liger_ops.hf.classes._subclasses", {})


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """The interpreter patches all of triton.language again on each call of a helper function.

    That is most of its time, and once for each module in a launch has the same effect.
    """
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if not hasattr(interpreter, "_patch_lang"):
        yield
        return
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(autouse=True)
def _seed_and_release_memory():
    torch.manual_seed(0)
    yield
    # The workers share one GPU, so none may sit on a large cache.
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()
