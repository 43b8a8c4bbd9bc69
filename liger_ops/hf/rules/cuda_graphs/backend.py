"""The backend that compiles the layers. Its graphs can be replayed during a decoder's call."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from torch_library_defs.core.op import NAMESPACE
from torch_library_defs.core.torch_internals import (
    compile_with_inductor,
    constant_while_tracing,
    tracing_backend,
    version_of,
    without_donated_buffers,
)

# Other libraries' ops may keep state on the host, which a replay would not bring up to date.
_KNOWN_NAMESPACES = ("aten", "prims", "higher_order", NAMESPACE)


class _Current(threading.local):
    # While a decoder runs its layers, this takes the place of each call of a `CompiledGraph`.
    runner: Callable[["CompiledGraph", tuple[Any, ...]], Any] | None = None


current = _Current()


def _why_not_replayable(module: fx.GraphModule) -> str:
    devices = set()
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        op = getattr(node.target, "default", node.target)
        if getattr(op, "namespace", "aten") not in _KNOWN_NAMESPACES:
            return f"a layer calls {node.target}"
        if node.meta.get("unbacked_bindings"):
            return "a size in a layer depends on data"
        if isinstance(value := node.meta.get("example_value"), Tensor):
            devices.add(value.device)
    return "a layer works on several devices, or on the CPU" if len(devices) > 1 else ""


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and not value.is_inference()


class CompiledGraph:
    """One of Dynamo's graphs, compiled. It takes sizes and tensors, and returns a sequence."""

    def __init__(self, run: Callable[..., Sequence[Any]], why_not_replayed: str) -> None:
        self.run, self.why_not_replayed = run, why_not_replayed
        self.has_run = False

    def __call__(self, *args: Any) -> Any:
        runner = current.runner
        return self.run(*args) if runner is None else runner(self, args)

    def run_first(self, args: tuple[Any, ...]) -> Sequence[Any]:
        """Runs it, and looks for what a replay on copies of the tensors would get wrong."""
        tensors = [arg for arg in args if type(arg) is not int]
        are_plain = all(map(_is_plain, tensors))
        versions = list(map(version_of, tensors)) if are_plain else []
        results = self.run(*args)
        if not are_plain:
            self.why_not_replayed = "a layer reads something other than ordinary tensors"
        elif versions != list(map(version_of, tensors)):
            self.why_not_replayed = "a layer changes a tensor in place"
        elif not all(map(_is_plain, results)) or _share_memory(results, tensors):
            self.why_not_replayed = "a layer returns something other than new tensors"
        self.has_run = True
        return results


def _share_memory(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    returned, given = ({x.untyped_storage().data_ptr() for x in xs} for xs in (results, inputs))
    return len(returned) < len(results) or not returned.isdisjoint(given)


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], options: dict[str, Any]
) -> CompiledGraph:
    why_not_replayed = _why_not_replayable(module)
    with without_donated_buffers():
        return CompiledGraph(compile_with_inductor(module, inputs, options), why_not_replayed)


@constant_while_tracing
def traces_for_replay() -> bool:
    """Whether Dynamo is tracing a layer that CUDA graphs will replay if the host limits it."""
    return current.runner is not None


@constant_while_tracing
def traces_for_the_host() -> bool:
    """Whether it is tracing any other layer. Inductor's kernels take less host time than ops."""
    is_layer = getattr(tracing_backend(), "compiler_fn", None) is compile_graph
    return is_layer and current.runner is None
