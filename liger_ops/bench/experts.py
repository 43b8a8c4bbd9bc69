"""The `experts` suite: transformers' experts, stock and patched, beside their grouped products."""

import copy
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import liger_ops
from liger_ops.bench import inductor, products
from liger_ops.bench.probe import Probe
from liger_ops.bench.results import LIGER_KERNEL, OURS, Record, Rows

TRITON = "ours, Triton products"
LORA_RANK = 16
# Each expert's logits are shifted by so many standard deviations, on average.
_SKEW = 0.5


class Layer(NamedTuple):
    name: str
    model_type: str
    experts: int
    top_k: int
    hidden: int
    inner: int


class Case(NamedTuple):
    layer: Layer
    tokens: int
    lora: bool = False

    def __str__(self) -> str:
        return f"{self.tokens} tokens" + ", LoRA" * self.lora


LAYERS = (
    Layer("Qwen3-30B-A3B", "qwen3_moe", 128, 8, 2048, 768),
    Layer("Mixtral-8x7B", "mixtral", 8, 2, 4096, 14336),
    Layer("gpt-oss-20b", "gpt_oss", 32, 4, 2880, 2880),
)
CASES = (
    *(Case(layer, tokens) for tokens in (8192, 512) for layer in LAYERS),
    Case(LAYERS[0], 8192, lora=True),
)


class _Block(nn.Module):
    """peft wraps a parameter by replacing its module, so that needs a parent."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return self.experts(x, index, weights)


def _stock_experts(layer: Layer, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(
        layer.model_type,
        hidden_size=layer.hidden,
        intermediate_size=layer.inner,
        moe_intermediate_size=layer.inner,
        num_local_experts=layer.experts,
    )
    with torch.device("meta"):
        model = AutoModel.from_config(config, experts_implementation="grouped_mm")
    experts = model.layers[0].mlp.experts.bfloat16().to_empty(device=device)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=layer.hidden**-0.5)
    return experts


def _with_adapters(block: nn.Module) -> nn.Module:
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=LORA_RANK, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, block)


def _liger_kernel(experts: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # Tuning would take minutes.
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(
        x, experts.gate_up_proj, experts.down_proj, index.int(), weights
    )


def _grouped_products(experts: Any, index: Tensor, is_trained: bool) -> Callable[[], None]:
    """Each weight's products with its input and its result's gradient, and its own gradient."""
    counts = torch.bincount(index.flatten(), minlength=experts.num_experts)
    grouped_mm = partial(F.grouped_mm, offs=counts.cumsum(0, dtype=torch.int32))
    factors = []
    for stored in (experts.gate_up_proj.detach(), experts.down_proj.detach()):
        weight = stored if experts.is_transposed else stored.mT
        x, grad = (weight.new_empty(index.numel(), size).normal_() for size in weight.shape[1:])
        factors += [(x, weight), (grad, weight.mT)]
        if is_trained:
            factors.append((x.T, grad) if experts.is_transposed else (grad.T, x))

    def run() -> None:
        for left, right in factors:
            grouped_mm(left, right)

    return run


def _saved_bytes(forward: Callable[[], Tensor], inputs: list[Tensor]) -> int:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x):
        forward()
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return sum(size for address, size in storages.items() if address not in given)


def _without_grouped_mm(work: Callable[[], Any]) -> Any:
    with mock.patch("liger_ops.kernels.experts.products.has_grouped_mm", lambda *_: False):
        return work()


def measure_case(case: Case, probe: Probe, max_autotune: bool = False) -> Record:
    torch.manual_seed(0)
    layer, randn = case.layer, partial(torch.randn, device=probe.device)
    experts = _stock_experts(layer, probe.device)
    stock = _with_adapters(_Block(experts)) if case.lora else _Block(experts)
    patched = copy.deepcopy(stock)
    liger_ops.patch(patched, strict=True, experts=True, lora=True)
    logits = randn(case.tokens, layer.experts) + _SKEW * randn(layer.experts)
    scores, index = logits.topk(layer.top_k)
    weights = scores.softmax(-1).bfloat16().requires_grad_()
    x, upstream = (randn(case.tokens, layer.hidden).bfloat16() for _ in range(2))
    inputs = (x.requires_grad_(), index, weights)

    def leaves(block: nn.Module) -> list[Tensor]:
        return [x, weights, *(p for p in block.parameters() if p.requires_grad)]

    def run(block: nn.Module, function: Callable[..., Tensor]) -> list[Tensor]:
        result = function(*inputs)
        gradients = torch.autograd.grad(result, leaves(block), upstream)
        # transformers sums a bias's gradient in bf16, which is too coarse to compare.
        biases = {id(p) for name, p in block.named_parameters() if name.endswith("bias")}
        pairs = zip(leaves(block), gradients, strict=True)
        return [result.detach(), *(grad for leaf, grad in pairs if id(leaf) not in biases)]

    functions: dict[str, tuple[nn.Module, Any]] = dict.fromkeys((OURS, TRITON), (patched, patched))
    if case.lora:  # Under torch.compile, peft's wrapper compiles again in every call.
        functions["peft"] = stock, stock
    else:
        functions["transformers"] = stock, stock
        compiled = inductor.compiled("transformers, inductor", stock, max_autotune)
        functions |= {name: (stock, function) for name, function in compiled.items()}
        if find_spec("liger_kernel") and not experts.has_bias:
            functions[LIGER_KERNEL] = stock, partial(_liger_kernel, experts)
    works: dict[str, Any] = {name: partial(run, *pair) for name, pair in functions.items()}
    works[TRITON] = partial(_without_grouped_mm, works[TRITON])
    floor = _grouped_products(experts, index, not case.lora)
    gradient_bytes = sum(leaf.nbytes for leaf in leaves(stock))
    figures = products.beside_products(works, floor, probe, gradient_bytes)
    for name, (block, function) in functions.items():
        if "failed" not in (timing := figures["implementations"][name]):
            given = [*inputs, *block.parameters()]
            timing["saved_bytes"] = _saved_bytes(partial(function, *inputs), given)
    return {"op": layer.name, "case": str(case), **figures}


def measure(probe: Probe, max_autotune: bool = False) -> Iterator[Record]:
    for case in CASES:
        if not case.lora or find_spec("peft"):
            yield measure_case(case, probe, max_autotune)


def rows(cases: list[Record]) -> Rows:
    return products.rows(cases, digits=2, memory=("saved_bytes", "extra_bytes"))
