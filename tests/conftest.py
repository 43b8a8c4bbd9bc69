"""The environment, markers and fixtures of every test.

With a GPU the tests run on it. Without one, the real kernels run on CPU tensors in Triton's
interpreter. LIGER_TEST_EXAMPLES sets the number of examples that each property draws.
"""

import gc
import logging
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support import interpreter, markers

HAS_GPU = torch.cuda.is_available()
USED_MARKER_ENTRIES = pytest.StashKey[set]()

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

pytest.register_assert_rewrite("tests.support.checks")


def pytest_configure(config):
    from torch._inductor import config as inductor  # imports Triton, so it cannot come earlier

    # Probing the CPU's vector instructions takes 15 s with a cold cache, and tests nothing of ours.
    inductor.cpp.vec_isa_ok = False
    # Triton 3.6's interpreter gives this on every loop.
    config.addinivalue_line("filterwarnings", "ignore:Conversion of an array:DeprecationWarning")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        return
    # A warm cache can serve graphs traced from older definitions. Workers inherit this one.
    cache = tempfile.mkdtemp(prefix="liger-inductor-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    used = config.stash[USED_MARKER_ENTRIES] = set()
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        for entry in markers.entries_that_select(item):
            item.add_marker(entry[0])
            used.add(entry)


@pytest.fixture
def used_marker_entries(pytestconfig):
    """The `markers.ENTRIES` that select a test of the whole suite."""
    if any(map(pytestconfig.getoption, ("file_or_dir", "ignore", "ignore_glob", "lf"))):
        pytest.skip("only a part of the suite was collected")
    return pytestconfig.stash[USED_MARKER_ENTRIES]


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
    """Tensors on `device` run the Triton kernels during this test."""
    import liger_ops

    triton = pytest.importorskip("triton")
    if not (HAS_GPU or triton.knobs.runtime.interpret):
        pytest.skip("there is no GPU, and Triton's interpreter is turned off")
    # Only the environment may skip the test. A library that has lost its kernels fails it.
    with liger_ops.use_reference(False):
        assert liger_ops.implementation(device) != "reference"
        yield


@pytest.fixture
def interpreted(kernels):
    """CPU tensors run the kernels in Triton's interpreter during this test."""
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("needs Triton's interpreter, which is off")


@pytest.fixture(params=["reference", "kernels"])
def backend(request):
    """Run this test once through the references and once through the Triton kernels."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def without_inductor(monkeypatch):
    """Makes `patch(compile=True)` use aot_eager, in new classes that hold no Inductor code."""
    monkeypatch.setattr(
        "liger_ops.hf.rules.cuda_graphs.backend.compile_with_inductor",
        lambda module, inputs, options: torch._dynamo.lookup_backend("aot_eager")(module, inputs),
    )
    monkeypatch.setattr("liger_ops.hf.engine.class_swap._subclasses", {})


@pytest.fixture
def matmul_flags():
    """Restores `allow_tf32`. monkeypatch would try to delete it, since it is in no `__dict__`."""
    flags = torch.backends.cuda.matmul
    before = flags.allow_tf32
    yield flags
    flags.allow_tf32 = before


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    interpreter.speed_up()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_earlier_files_left():
    """A trainer runs the collector whenever it starts, which would take a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed_and_release_memory():
    torch.manual_seed(0)
    yield
    # The workers share one GPU, so none may sit on a large cache.
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()
