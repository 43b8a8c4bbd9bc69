"""What is particular to varlen_attention: its fused routes, its memory and malformed offsets."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import liger_ops
from tests.support.checks import assert_identical, capture, check, run
from tests.support.fresh_process import python
from tests.support.inputs import Maker
from tests.support.op_table import OP
from torch_library_defs import blockwise_attention

ATTENTION = OP["varlen_attention"]
MALFORMED = {
    "starts late": ([1, 4, 10], 10),
    "ends early": ([0, 4, 9], 10),
    "ends late": ([0, 4, 11], 10),
    "falls": ([0, 6, 4, 10], 10),
    "negative": ([0, -(2**31), 10], 10),
    "past max_seqlen": ([0, 4, 10], 5),
}


def sample(device, lengths, dtype=torch.float32, heads=(4, 2), width=16, pads=None, **options):
    """`pads` gives the number of padded tokens at the end of each document."""
    m, ends = Maker(device, dtype, torch.float32), list(itertools.accumulate(lengths))
    q, k, v = (m.activation(ends[-1], count, width) for count in (*heads, heads[1]))
    if options.pop("with_sinks", False):
        options["sinks"] = m.param(heads[0], mean=2.0)
    if pads is not None:
        padding = [at for end, n in zip(ends, pads, strict=True) for at in range(end - n, end)]
        options["padding"] = torch.tensor(padding, dtype=torch.int64, device=device)
    offsets = torch.tensor([0, *ends], dtype=torch.int32, device=device)
    return dict(q=q, k=k, v=v, cu_seqlens=offsets, max_seqlen=max(lengths), **options)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 9])
def test_documents_that_straddle_blocks(causal, window, backend, device, monkeypatch):
    monkeypatch.setattr(blockwise_attention, "_MOST_QUERIES", 16)
    lengths, pads = [0, 37, 1, 0, 50, 16, 0], [0, 12, 1, 0, 0, 3, 0]
    check(
        ATTENTION, sample(device, lengths, causal=causal, window=window, pads=pads, with_sinks=True)
    )


def test_one_document_is_sdpa(backend, device):
    arguments = sample(device, [33], scale=0.2)
    heads = (arguments[name].transpose(0, 1) for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=0.2, enable_gqa=True
    )
    torch.testing.assert_close(liger_ops.varlen_attention(**arguments), expected.transpose(0, 1))


def test_a_sink_of_minus_infinity_is_no_sink(backend, device):
    arguments = sample(device, [5, 3], pads=[0, 3])
    sinks = torch.full((4,), -torch.inf, device=device)
    found = run(ATTENTION.function, {**arguments, "sinks": sinks})
    assert not found.pop("gradient of sinks").any()
    torch.testing.assert_close(found, run(ATTENTION.function, arguments))


def test_autocast_casts_as_sdpa_does(backend, device):
    arguments = sample(device, [5, 3])
    narrow = {**arguments, **{name: arguments[name].half() for name in "qkv"}}
    with torch.autocast(device.type, torch.float16):
        actual = liger_ops.varlen_attention(**{**arguments, "v": narrow["v"]})
    assert torch.equal(actual, liger_ops.varlen_attention(**narrow))


class Largest(TorchDispatchMode):
    """Counts the elements of the largest tensor that any op returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_reference_builds_nothing_that_grows_with_the_square_of_the_batch():
    def largest(documents):
        arguments = sample("cpu", [100] * documents, heads=(1, 1), width=2)
        call = blockwise_attention.Attention(*arguments.values(), True, None, None, None, None)
        with Largest() as watch:
            blockwise_attention.forward(call)
            blockwise_attention.backward((*map(torch.empty_like, call[:3]), None), call.q, call)
        return watch.elements

    assert 0 < largest(200) == largest(20) < 2000**2 / 10


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_offsets_raise_on_cpu(fault, backend):
    offsets, longest = MALFORMED[fault]
    bad = {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32), "max_seqlen": longest}
    with pytest.raises(ValueError, match=r"^varlen_attention: cu_seqlens must rise from 0"):
        liger_ops.varlen_attention(**{**sample("cpu", [4, 6]), **bad})


@pytest.mark.parametrize("index", [-1, 10])
def test_padding_out_of_range_raises_on_cpu(index, backend):
    with pytest.raises(IndexError, match=r"^varlen_attention: padding must lie in"):
        liger_ops.varlen_attention(**sample("cpu", [4, 6]), padding=torch.tensor([index]))


ASSERTS = """
import json, sys, torch, liger_ops
offsets, longest = json.loads(sys.argv[1])
q = torch.randn(10, 2, 16, device="cuda", dtype=torch.bfloat16)
try:
    liger_ops.varlen_attention(q, q, q, torch.tensor(offsets, device="cuda").int(), longest)
    torch.cuda.synchronize()
except RuntimeError:
    print("stopped")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_offsets_trip_a_device_assert(fault):
    """The assert ruins the CUDA context, so a child process takes it."""
    assert "stopped" in python(ASSERTS, list(MALFORMED[fault]))


RAGGED = [0, 300, 1, 129, 0, 517]
PADS = [0, 211, 1, 0, 0, 30]
# The route that each case takes on a card with FlashAttention, then its lengths and options.
FUSED = {
    "ragged": ("_Flash", RAGGED, {}),
    "both directions": ("_Flash", RAGGED, {"causal": False}),
    "window": ("_Flash", RAGGED, {"window": 100}),
    "window both ways": ("_Flash", RAGGED, {"window": 100, "causal": False}),
    "sinks": ("_Flash", RAGGED, {"window": 128, "with_sinks": True, "width": 64}),
    "wide heads": ("_Flash", RAGGED, {"heads": (4, 1), "width": 256, "scale": 0.05}),
    "no padding": ("_Flash", RAGGED, {"pads": [0] * 6}),
    "padding": ("_FlashBeforePadding", RAGGED, {"pads": PADS}),
    "padding, window": ("_FlashBeforePadding", RAGGED, {"pads": PADS, "window": 70, "width": 256}),
    "padding, sinks": (
        "_FlashBeforePadding",
        RAGGED,
        {"pads": PADS, "window": 70, "with_sinks": True},
    ),
    "long document": (None, [4096], {"width": 128}),
    "long document of any length": (None, [4099], {"width": 128}),
    "equal documents": (None, [2401] * 3, {"width": 64, "with_sinks": True}),
    "equal, both directions": (None, [2901] * 2, {"width": 64, "causal": False}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", FUSED)
def test_fused_routes(case, dtype, kernels, device, monkeypatch):
    from liger_ops.kernels import attention

    if not liger_ops.devices.has_flash_attention(device, dtype, 64):
        pytest.skip("needs a card with FlashAttention")
    route, lengths, options = FUSED[case]
    taken, choose = [], attention._route
    monkeypatch.setattr(attention, "_route", lambda call: taken.append(choose(call)) or taken[-1])
    check(ATTENTION, sample(device, lengths, dtype, **options))
    assert taken
    # Whether SDPA prefers cuDNN for equal documents depends on the card.
    assert {type(found).__name__ for found in taken} <= ({route} if route else {"_Cudnn", "_Flash"})


def test_documents_of_one_token_return_their_values(kernels, device):
    """The gradients of q and k are exactly 0, which fused kernels miss by the rounding of fp32."""
    arguments = sample(device, [1, 0, 1, 1], torch.float16, heads=(2, 2))
    upstream = torch.randn_like(arguments["v"])
    found, zeros = run(ATTENTION.function, arguments, [upstream]), torch.zeros_like(upstream)
    expected = {"gradient of q": zeros, "gradient of k": zeros, "gradient of v": upstream}
    torch.testing.assert_close(found, {"result 0": arguments["v"], **expected}, rtol=0, atol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[2000, 1500], [4096]], ids=str)
def test_backward_repeats_in_deterministic_mode(lengths, kernels, device):
    arguments = sample(device, lengths, torch.bfloat16, width=64)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (run(ATTENTION.function, arguments) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    for other in others:
        assert_identical(other, first)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[150, 300, 50], [3000, 3000]], ids=str)
def test_fused_routes_are_captured_in_a_cuda_graph(lengths, kernels, device):
    arguments = sample(device, lengths, torch.bfloat16, width=64, with_sinks=True)
    upstream = [torch.randn_like(arguments["q"])]
    graph, captured = capture(ATTENTION.function, arguments, upstream)
    arguments["cu_seqlens"].copy_(sample(device, lengths[::-1])["cu_seqlens"])
    graph.replay()
    torch.testing.assert_close(
        captured, check(ATTENTION, arguments, upstream), rtol=0.02, atol=0.02
    )
