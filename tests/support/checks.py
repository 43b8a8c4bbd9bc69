"""Running an op forward and backward, and judging what comes out."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import liger_ops
from tests.support.inputs import Maker

# The units in the last place that the error bound allows. A 16-bit result is rounded from fp32,
# so it needs few. In float64 the formula is also the true value, so these cover both errors.
ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 32}


def few_ulps(dtype):
    return ULPS[dtype] * torch.finfo(dtype).eps


def runnable(dtype, device):
    """`dtype`, except that fp16 stands in for bf16 in the interpreter, which cannot round to it."""
    interpreted = liger_ops.implementation(device) == "triton-interpreter"
    return torch.float16 if interpreted and dtype == torch.bfloat16 else dtype


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def differentiable(results):
    return [y for y in as_tuple(results) if y.requires_grad]


def tensors(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def inexact(x):
    return x.is_floating_point() or x.is_complex()


def floating(arguments):
    """The names of the tensors that can have gradients. A teacher's are constant."""
    return [n for n, x in tensors(arguments).items() if inexact(x) and not n.startswith("teacher")]


def with_grad(arguments, names=None):
    """The same memory as new leaves, of which `names` (by default all that can) want gradients."""
    names = floating(arguments) if names is None else names
    leaves = {n: x.detach().requires_grad_(n in names) for n, x in tensors(arguments).items()}
    return {**arguments, **leaves}


def widen(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float64))


def in_float64(arguments):
    return {**arguments, **{n: widen(x) for n, x in tensors(arguments).items() if inexact(x)}}


def run(function, arguments, upstream=None, wanted=None):
    """Results and gradients by name. `upstream` is a list of gradients, or a Maker of them."""
    wanted = floating(arguments) if wanted is None else wanted
    arguments = with_grad(arguments, wanted)
    results = as_tuple(function(**arguments))
    upstream = upstream or Maker(results[0].device, seed=1)
    if isinstance(upstream, Maker):
        upstream = upstream.upstream(results)
    values = {f"result {i}": y.detach() for i, y in enumerate(results)}
    if wanted:
        live = [i for i, y in enumerate(results) if y.requires_grad]
        gradients = torch.autograd.grad(
            [results[i] for i in live], [arguments[n] for n in wanted], [upstream[i] for i in live]
        )
        values.update({f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True)})
    return values


def assert_within_bound(actual, eager, truth, what="value", precision=None, terms=0.0):
    """The error against float64 is at most twice eager's, plus a few units in the last place.

    That must hold for the largest error and for the mean error, in which small entries count too.
    `precision` is a narrower dtype that the value passed through. `terms` is the size of terms
    that may have cancelled in it, whose rounding in fp32 or wider remains.
    """
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype), what
    if not inexact(actual):  # Rounding may change a choice, such as that of the likeliest class.
        assert ((actual == eager) | (actual == truth)).all(), what
    if actual.numel() == 0 or not inexact(actual):
        return
    if actual.is_complex():
        actual, eager, truth = (
            torch.view_as_real(x.resolve_conj()) for x in (actual, eager, truth)
        )
    slack = max(few_ulps(actual.dtype), few_ulps(precision or actual.dtype))
    subnormal = torch.finfo(actual.dtype).tiny * torch.finfo(actual.dtype).eps
    floor = subnormal + terms * few_ulps(
        precision or torch.promote_types(actual.dtype, torch.float32)
    )
    error, eager_error = (widen(actual) - truth).abs(), (widen(eager) - truth).abs()
    assert eager_error.isfinite().all(), f"{what}: eager is not finite, so it bounds nothing"
    for norm in (torch.max, torch.mean):
        ours, theirs, size = (norm(x).item() for x in (error, eager_error, truth.abs()))
        assert ours <= 2 * theirs + slack * size + floor, (
            f"{what}: {norm.__name__} error {ours:.3g} (eager: {theirs:.3g}), size {size:.3g}"
        )


def capture(function, arguments, upstream):
    """A CUDA graph of forward and backward, and the values that it fills, as `run` gives them."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(function, arguments, upstream)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        return graph, run(function, arguments, upstream)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            actual[name], expected[name], rtol=0, atol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def memory_of(x):
    """A copy of every byte of the buffer that `x` views."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).clone()


def judge(op, arguments, upstream, actual, wanted=None, formula=None, precision=None):
    """Assert that `actual`, which `run` gave for these arguments, meets the error bound."""
    formula = formula or op.formula
    precision = precision or (op.rounds_like and arguments[op.rounds_like].dtype)
    eager = run(formula, arguments, upstream, wanted)
    truth = run(formula, in_float64(arguments), [widen(g) for g in upstream], wanted)
    terms = op.cancelling(truth, upstream) if getattr(op, "cancelling", None) else {}
    if op.class_weights and arguments.get("reduction", "mean") == "mean":
        # Each row adds (its loss - the mean loss) / the total weight to this gradient, and those
        # two terms cancel if it is the only row.
        kept = (arguments["target"] != arguments.get("ignore_index", -100)).sum().clamp(min=1)
        terms[f"gradient of {op.class_weights}"] = abs(
            truth["result 0"] * upstream[0] / kept
        ).item()
    assert actual.keys() == eager.keys()
    for name, value in actual.items():
        what = f"{op.name}: {name}"
        assert_within_bound(value, eager[name], truth[name], what, precision, terms.get(name, 0))


def check(op, arguments, upstream=None, wanted=None, function=None, formula=None, precision=None):
    """Assert that results and gradients meet the error bound and that no input was written.

    `function` and `formula` replace the op's own. Returns the values, as `run` does.
    """
    if not isinstance(upstream, list):
        results = as_tuple((formula or op.formula)(**arguments))
        upstream = (upstream or Maker(results[0].device, seed=1)).upstream(results)
    inputs = {**tensors(arguments), **{f"upstream {i}": g for i, g in enumerate(upstream)}}
    before = {name: memory_of(x) for name, x in inputs.items()}
    actual = run(function or op.function, arguments, upstream, wanted)
    for name, x in inputs.items():
        assert torch.equal(memory_of(x), before[name]), f"{name} was written"
    judge(op, arguments, upstream, actual, wanted, formula, precision)
    return actual


class Recorder(TorchDispatchMode):
    """Records each call of an op in torch.ops.liger as (op, args, kwargs, results)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func.namespace == "liger":
            self.calls.append((func, args, kwargs or {}, as_tuple(results)))
        return results


def record(op, arguments, upstream=None, wanted=None):
    """The calls of liger ops that one forward and backward makes."""
    with Recorder() as recorder:
        run(op.function, arguments, upstream, wanted)
    assert recorder.calls, f"{op.name} reached no custom op"
    return recorder.calls
