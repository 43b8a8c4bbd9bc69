"""The `lora` suite: peft's layers, eager, under Inductor and patched, beside the base layers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import liger_ops
from liger_ops.bench import inductor
from liger_ops.bench.probe import Probe
from liger_ops.bench.products import beside_products
from liger_ops.bench.results import OURS, Record
from liger_ops.hf.rules.lora.runtime import project_together

# The sizes of Llama-3-8B, on the mean number of tokens in a chat batch.
TOKENS, HIDDEN, KEYS, INTERMEDIATE = 5759, 4096, 1024, 14336
ONE, QKV, MLP = "one projection", "q, k and v", "gated MLP"


class Case(NamedTuple):
    block: str
    rank: int = 16
    dropout: float = 0.0
    autocast: bool = True
    nf4: bool = False

    def __str__(self) -> str:
        notes = {"dropout": self.dropout, "no autocast": not self.autocast, "NF4": self.nf4}
        return ", ".join([f"rank {self.rank}", *filter(notes.get, notes)])


CASES = (
    *(Case(block, rank) for block in (ONE, QKV, MLP) for rank in (8, 16, 64)),
    *(Case(block, dropout=0.05) for block in (ONE, MLP)),
    *(Case(block, autocast=False) for block in (ONE, MLP)),
    *(Case(block, nf4=True) for block in (ONE, MLP)),
)


def _base(case: Case, device: torch.device) -> Any:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    with device:
        if case.block == MLP:
            block: Any = LlamaMLP(LlamaConfig(hidden_size=HIDDEN, intermediate_size=INTERMEDIATE))
        else:
            widths = {"q_proj": HIDDEN} | (
                {"k_proj": KEYS, "v_proj": KEYS} if case.block == QKV else {}
            )
            block = nn.ModuleDict({n: nn.Linear(HIDDEN, w, False) for n, w in widths.items()})
    block.bfloat16().requires_grad_(False)
    if case.nf4:
        _quantise(block)
    return block


def _quantise(block: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(block.named_children()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            quantised = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4")
            quantised.weight.data = layer.weight.data.cpu()
            setattr(block, name, quantised.to(layer.weight.device))
    block.is_loaded_in_4bit = True  # peft picks its class of layer by this.


def _with_adapters(base: Any, case: Case) -> Any:
    import peft

    targets = [name for name, layer in base.named_children() if isinstance(layer, nn.Linear)]
    config = peft.LoraConfig(
        r=case.rank,
        lora_alpha=2 * case.rank,
        lora_dropout=case.dropout,
        target_modules=targets,
        init_lora_weights=False,
    )
    return peft.get_peft_model(copy.deepcopy(base), config).get_base_model().train()


def _results(block: Any, x: Tensor) -> Sequence[Any]:
    if not isinstance(block, nn.ModuleDict):
        return [block(x)]
    return [layer(x) for layer in block.values()]


def measure_case(case: Case, probe: Probe, max_autotune: bool = False) -> Record:
    torch.manual_seed(0)
    base = _base(case, probe.device)
    stock = _with_adapters(base, case)
    patched = copy.deepcopy(stock)
    liger_ops.patch(patched, strict=True, lora=True)
    ours: Callable[..., Any] = partial(_results, patched)
    if case.block == QKV:  # This is what a patched attention module calls.
        ours = lambda x: project_together(x, *patched.values())  # noqa: E731
    randn = partial(torch.randn, device=probe.device, dtype=torch.bfloat16)
    x = randn(1, TOKENS, HIDDEN).requires_grad_()
    upstream = [randn(y.shape) for y in _results(base, x)]

    def run(block: nn.Module, function: Callable[..., Any]) -> list[Tensor]:
        with torch.autocast(probe.device.type, torch.bfloat16, enabled=case.autocast):
            results = function(x)
        leaves = [x, *(p for p in block.parameters() if p.requires_grad)]
        return [*(y.detach() for y in results), *torch.autograd.grad(results, leaves, upstream)]

    compiled = inductor.compiled("peft, inductor", lambda x: _results(stock, x), max_autotune)
    works = {
        OURS: partial(run, patched, ours),
        "peft": partial(run, stock, partial(_results, stock)),
        **{name: partial(run, stock, function) for name, function in compiled.items()},
    }
    if case.block == MLP:
        liger_ops.patch(base)
    frozen = partial(run, base, partial(_results, base))
    # Inductor draws other masks, so under dropout its results cannot be compared.
    unchecked = tuple(compiled) if case.dropout else ()
    figures = beside_products(works, frozen, probe, x.nbytes, unchecked)
    return {"op": case.block, "case": str(case), **figures}


def measure(probe: Probe, max_autotune: bool = False) -> Iterator[Record]:
    for case in CASES:
        if not case.nf4 or find_spec("bitsandbytes"):
            yield measure_case(case, probe, max_autotune)
