"""The forward that TRL's `add_fused_lm_head` gives a model, with our head and without padding."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CellType, MethodType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

from ..engine import bindings, probe
from ..engine.class_swap import member, wrappers
from ..rules.decoder.request import OutputRequest
from ..rules.lm_head.runtime import TAKES_SKIP_LOGITS
from ..rules.unpad.runtime import request_keyword
from .stand_ins import LogProbs, compacts, with_globals

_IGNORED = -100
# accelerate keeps the forward that it wraps under the last two.
_FORWARDS = ("forward", "_original_forward", "_old_forward")
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _among_wrappers(forward: Any) -> Any:
    found = (each for each in wrappers(forward) if bindings.module_of(each) == "trl.trainer.utils")
    return next(found, None)


def find_forward(model: nn.Module) -> Any:
    """TRL's function among the wrappers of this instance's `forward`, or None."""
    return next(filter(None, (_among_wrappers(vars(model).get(name)) for name in _FORWARDS)), None)


def _innermost_cell(fused: Any) -> CellType | None:
    """Where TRL holds the forward that it wrapped first. Each trainer of a model wraps it again."""
    cell = None
    while fused is not None and "original_forward" in fused.__code__.co_freevars:
        cell = fused.__closure__[fused.__code__.co_freevars.index("original_forward")]
        fused = _among_wrappers(cell.cell_contents)
    return cell


@contextlib.contextmanager
def taken_off(model: nn.Module) -> Iterator[None]:
    """Lets `patch` and `unpatch` see the forward that TRL has wrapped, if any, and rebind that."""
    attributes, cell = vars(model), _innermost_cell(find_forward(model))
    if cell is None:
        yield
        return
    # What a wrapper keeps holds TRL's function if it came later, and otherwise has to be rebound.
    later = [
        name for name in _FORWARDS if name == "forward" or _among_wrappers(attributes.get(name))
    ]
    outer = {name: attributes.pop(name) for name in later}
    attributes["forward"] = cell.cell_contents
    try:
        yield
    finally:
        cell.cell_contents = attributes["forward"]
        attributes.update(outer)


def replace_forward(model: nn.Module, old: Any, new: Any) -> None:
    """Puts one function in the place of another, wherever the instance or a wrapper holds it."""
    attributes = vars(model)
    for name in _FORWARDS:
        if getattr(attributes.get(name), "__func__", None) is old:
            attributes[name] = MethodType(new, model)
            continue
        for wrapper in list(wrappers(attributes.get(name))):
            if wrapper is not new and getattr(wrapper, "__wrapped__", None) is old:
                wrapper.__wrapped__ = new
                for cell in getattr(wrapper, "__closure__", None) or ():
                    if cell.cell_contents is old:
                        cell.cell_contents = new


def scored_positions(kwargs: dict[str, Any]) -> Tensor | None:
    """The positions whose hidden states TRL's forward reads."""
    if kwargs.get("shift_labels") is not None:
        return kwargs["shift_labels"] != _IGNORED
    labels = kwargs.get("labels")
    return None if labels is None else F.pad(labels[:, 1:] != _IGNORED, (0, 1))


def request_for(backbone: nn.Module, has_target: Tensor | None) -> dict[str, OutputRequest]:
    """The keyword that lets a decoder drop all the padding but these positions."""
    if has_target is None:
        return {}
    # TRL gives its balancing loss the attention mask.
    request = OutputRequest(computes_loss=True, returns_logits=False, masks_router_logits=True)
    request.has_target = has_target
    return request_keyword(backbone, request)


def with_our_head(
    fused: Any, head: LogProbs, unpads: bool = False, keeps_logits: bool = True
) -> Callable[..., Any]:
    """With `keeps_logits`, a call of the model in the ordinary way gets its logits."""
    names = {head.NAME: head, "_use_triton": compacts(fused.__globals__["_use_triton"])}
    scoring = with_globals(fused, **names)

    @functools.wraps(fused)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            if keeps_logits and member(self, TAKES_SKIP_LOGITS):
                kwargs.setdefault("skip_logits", False)
            return fused(self, *args, **kwargs)
        if unpads:
            kwargs.update(request_for(self.base_model, scored_positions(kwargs)))
        return scoring(self, *args, **kwargs)

    return forward


def probe_parameter(tensor: Tensor) -> Tensor:
    """Marks a made-up weight as gathered, since under ZeRO-3 TRL asks that of each one."""
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    if is_deepspeed_zero3_enabled():
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    return tensor


class _Stub:
    """As little of a model as TRL's forward needs. Its backbone returns what it is given."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        config = SimpleNamespace(final_logit_softcapping=4.0, logit_scale=0.7)
        config.get_text_config, config.unpadded_vocab_size = lambda: config, len(weight) - 1
        self.config, self.head = config, nn.Module()
        self.head.weight, self.head.bias = probe_parameter(weight), probe_parameter(bias)

    def forward(self) -> None: ...

    def base_model(self, hidden: Tensor, **kwargs: Any) -> Any:
        return SimpleNamespace(last_hidden_state=hidden)

    def get_output_embeddings(self) -> nn.Module:
        return self.head


def why_not_equivalent(fused: Any) -> str:
    """Runs TRL's forward on a stub, as it is, and with our head and NaN at unscored positions."""
    namespace = fused.__globals__
    unknown = "this release of TRL scores tokens in a way that is not recognised"
    if not {"add_fused_lm_head", "_use_triton", LogProbs.NAME} <= namespace.keys():
        return unknown
    if _innermost_cell(fused) is None:
        return unknown
    labels = torch.tensor(
        [[3, _IGNORED, 0, 5, 1, _IGNORED], [_IGNORED, 2, 2, _IGNORED, 6, 4]], device="cpu"
    )

    def run(ours: bool, hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        stub: Any = _Stub(weight, bias)
        namespace["add_fused_lm_head"](stub, temperature=0.8, outputs=_OUTPUTS)
        forward = stub.forward.__func__
        if ours:
            head = LogProbs(namespace, DEFAULT_MEMORY_BUDGET, expects_sum=False)
            assert forward.__code__ is fused.__code__ and head.knows_arguments()
            forward = with_our_head(forward, head)
            unread = ~scored_positions({"labels": labels})  # type: ignore[operator]
            hidden = hidden.masked_fill(unread[..., None], torch.nan)
        found = forward(stub, hidden, labels=labels, fused_lm_head=True)
        return (torch.stack([found[name].float() for name in _OUTPUTS]),)

    with probe.probing():
        inputs = probe.sample(2, 6, 4), probe.sample(8, 4), probe.sample(8)
        agrees = probe.agree(functools.partial(run, False), functools.partial(run, True), *inputs)
    return "" if agrees else "TRL's head gives other results than ours on a sample, or cannot run"
