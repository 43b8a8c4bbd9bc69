"""Every private torch API that the project uses, so that a new torch can break only this file.

Importing it never fails for lack of one. Those that only save time have a public substitute; the
others are looked up when they are first needed.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

# Registration and dispatch

# The key that the dispatcher visits first while a torch.func transform is active, and only then.
TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
# The key of the older vmap, which is behind is_grads_batched and vectorised Jacobians.
LEGACY_VMAP_KEY = "Batched"
# The public form imports Dynamo at once, which takes seconds.
_disable_dynamo: Any = getattr(torch, "_disable_dynamo", torch.compiler.disable)


def parse_schema(schema: str) -> Any:
    return torch._C.parse_schema(schema)


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a kernel from Dynamo, which would otherwise compile it if a skipped frame calls it."""
    # torch caches its wrapper in an attribute of the function, which a bound method cannot take.
    return _disable_dynamo((lambda *args: kernel(*args)) if hasattr(kernel, "__self__") else kernel)


class _Dispatcher:
    """What the eager shortcut needs. The constructor tries each part, and raises if one is gone."""

    def __init__(self) -> None:
        self._keys = torch._C.DispatchKey
        self._below_autograd = torch._C._after_autograd_keyset
        self.any_requires_grad = torch._C._any_requires_grad
        self.any_requires_grad(None, 1.0)
        self.leads_to("CPU")(torch._C.DispatchKeySet(self._keys.CPU))
        self.native_apply(torch.autograd.Function)

    def leads_to(self, device_key: str) -> Callable[[Any], bool]:
        """Returns a test of a call's keys: is nothing between autograd and the device's kernel?"""
        wanted, known = getattr(self._keys, device_key), {}

        def test(keys: Any) -> bool:
            bits = keys.raw_repr()
            if bits not in known:
                known[bits] = (keys & self._below_autograd).highestPriorityTypeId() == wanted
            return known[bits]

        return test

    def native_apply(self, function: Any) -> Callable[..., Any]:
        """`function.apply` without its Python half, which serves only torch.func."""
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]


try:
    DISPATCHER: _Dispatcher | None = _Dispatcher()
except (AttributeError, TypeError):
    DISPATCHER = None


def autograd_restored() -> Any:
    """A context that lifts the dispatcher's ban on autograd inside an op's body."""
    key = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for allowed in (
        key.AutogradFunctionality,
        key.AutogradOther,
        key.AutogradNestedTensor,
        key.ADInplaceOrView,
    ):
        excluded = excluded.remove(allowed)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


# Transforms


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def only_vmap_is_active() -> bool:
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return all(layer.key() == functorch.TransformType.Vmap for layer in layers)


def is_legacy_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


# Devices


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# The address of a device's current stream. The public form builds a Stream object first.
current_cuda_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts without waiting for the device."""
    torch._assert_async(condition, message)


def flash_attention(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._flash_attention_forward.default(*args, **options)


def flash_attention_backward(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._flash_attention_backward.default(*args, **options)


def cudnn_attention(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_cudnn_attention.default(*args, **options)


def cudnn_attention_backward(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(*args, **options)


def sdpa_backend(*args: Any, **options: Any) -> int:
    """The value of the `SDPBackend` that `F.scaled_dot_product_attention` would take."""
    return torch.ops.aten._fused_sdp_choice.default(*args, **options)


# Collectives that torch.compile can trace


def all_reduce(tensor: Tensor, reduction: str, mesh: Any, mesh_dim: int) -> Tensor:
    from torch.distributed import _functional_collectives as collectives

    return waited_for(collectives.all_reduce(tensor, reduction, (mesh, mesh_dim)))


def waited_for(tensor: Tensor) -> Tensor:
    """The plain tensor, if this is the pending result of a collective."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


# Tracing


def is_fake(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def has_readable_values(tensor: Tensor) -> bool:
    """Whether the shape of a result may depend on its values, which tracing and vmap forbid."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return False
        tensor = functorch.get_unwrapped(tensor)
    return type(tensor) is Tensor and not (tensor.is_meta or in_fake_mode())


def in_fake_mode() -> bool:
    return torch._guards.active_fake_mode() is not None


def data_dependent_size(fake: Any, at_least: int) -> int:
    """A new unbacked size, even where Dynamo was not told to allow them."""
    from torch._library.fake_impl import allocate_size

    if fake.device.type != "cpu" and torch.__version__ < "2.14":
        from torch._inductor import config

        # Inductor raises if it has to choose this for an unbacked size. It chooses after the
        # trace has ended, so the setting cannot be restored.
        if config.triton.mix_order_reduction_split_size is None:
            config.triton.mix_order_reduction_split_size = 32
    return allocate_size(fake.fake_mode.shape_env, at_least)


def config_setter(config: Any, **values: Any) -> Callable[[], Callable[[], None]]:
    """A faster `config.patch`: the result sets the values, and returns what restores them."""
    return config._make_closure_patcher(**values)


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@constant_while_tracing
def has_data_dependent_sizes() -> bool:
    """Whether the graph that Dynamo is tracing holds an unbacked size so far."""
    mode = torch._guards.TracingContext.get().fake_mode
    return (
        mode is not None
        and mode.shape_env is not None
        and mode.shape_env.unbacked_symint_counter > 0
    )


@constant_while_tracing
def traces_checkpoint() -> bool:
    """Whether the code that Dynamo is tracing lies inside a checkpoint."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracers = InstructionTranslator.current_tx().output.tracers
    return any("activation_checkpoint" in str(tracer.source_target) for tracer in tracers)


@constant_while_tracing
def traces_plain_checkpoint() -> bool:
    """Whether it lies inside a checkpoint, and inside none that has a policy."""
    return traces_checkpoint() and not any(
        frame.f_globals.get("__name__") == "torch._dynamo.variables.higher_order_ops"
        and frame.f_locals.get("context_fn") is not None
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def tracing_backend() -> Any:
    """The wrapper that torch.compile made of the backend for which Dynamo is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


@constant_while_tracing
def _traces_for_static_shapes() -> bool:
    from torch._inductor import config

    # This is asked outside traced code, where torch 2.11 would always answer True.
    if torch.compiler.is_exporting():
        return True
    backend = tracing_backend()
    options = getattr(backend, "config", None)
    if isinstance(options, dict) and "triton.cudagraphs" in options:
        return options["triton.cudagraphs"]
    return config.triton.cudagraphs or getattr(backend, "compiler_name", None) == "cudagraphs"


def needs_static_shapes(tensor: Tensor) -> bool:
    """Whether the work on this tensor is bound for a CUDA graph or an export, or has no data."""
    if torch.compiler.is_dynamo_compiling():
        return _traces_for_static_shapes()
    if tensor.is_meta or type(tensor) is not Tensor or in_func_transform():
        return True
    return torch.jit.is_tracing() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


# What `patch` needs to know of modules, their hooks and their wrappers

# A module's own dicts. Unlike `named_children` and its kin, they keep None and repeated values.
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
# The attribute under which `nn.Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
# The package that defines the hooks of composable `replicate` and `checkpoint`.
COMPOSABLE_PACKAGE = "torch.distributed._composable"
# The attribute under which FSDP1 keeps a module's flattened weights.
FLAT_PARAMETER = "_flat_param"
# The attributes under which FSDP1, activation checkpointing and torch.compile hold a module.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def own_modules(module: torch.nn.Module) -> Any:
    """As `own_parameters`, but a function, since Dynamo cannot trace an `attrgetter`."""
    return module._modules


def flattened_shapes(wrapper: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Size]]:
    """The module, name and shape of each weight that this wrapper of FSDP1 has flattened."""
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is None:
        return []
    shapes = {
        (i.module, i.param_name): s for i, s in zip(flat._param_infos, flat._shapes, strict=True)
    }
    for tied in flat._shared_param_infos:
        shapes[tied.module, tied.param_name] = shapes[tied.prim_module, tied.prim_param_name]
    return [(*place, shape) for place, shape in shapes.items()]


def set_own_parameters(module: torch.nn.Module, parameters: dict[str, Any]) -> None:
    """Gives the module another dict of parameters, whose values may be plain tensors."""
    vars(module)["_parameters"] = parameters


def own_parameter(module: torch.nn.Module, name: str) -> Any:
    """The parameter or None. Unlike `getattr`, it runs no parametrisation."""
    return module._parameters.get(name)


def wrapped(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside, if this is a wrapper of FSDP1, checkpointing or torch.compile."""
    for name in _WRAPPED:
        if name in module._modules:
            return module._modules[name]
    return None


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside all such wrappers."""
    inner = wrapped(module)
    return module if inner is None else unwrapped(inner)


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs any hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def own_forward_hooks(module: torch.nn.Module) -> tuple[Any, ...] | None:
    """The module's forward hooks and pre-hooks, or None if backward or global hooks run too."""
    if module._backward_hooks or module._backward_pre_hooks or has_global_hooks():
        return None
    if module._forward_pre_hooks or module._forward_hooks:
        return (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return ()


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the node that backward is running; None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def in_recomputation() -> bool:
    """Whether a non-reentrant checkpoint is running its function again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


def in_selective_checkpoint() -> bool:
    """Whether a checkpoint's policy is choosing, op by op, what to keep."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def calling_code() -> Iterator[CodeType]:
    """The code of each caller, nearest first, with the functions that Dynamo is tracing."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_tracer = frame.f_globals.get("__name__") == "torch._dynamo.symbolic_convert"
        tracer = frame.f_locals.get("self") if is_tracer else None
        yield getattr(tracer, "f_code", frame.f_code)
        frame = frame.f_back


def without_dispatch_modes() -> Any:
    """A context in which the caller's dispatch modes, such as fake tensors, are switched off."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def dynamo_and_shape_configs() -> tuple[Any, Any]:
    """The config modules of Dynamo and of symbolic shapes, for `config_setter`."""
    from torch._dynamo import config
    from torch.fx.experimental import _config

    return config, _config


# Compiled layers and their CUDA graphs

version_of = attrgetter("_version")


def without_donated_buffers() -> Any:
    """A context to compile a graph in, so that its backward leaves the saved activations intact.

    With `donated_buffer=False` instead, `retain_graph` would raise once that setting is restored.
    """
    from unittest import mock

    from torch._functorch._aot_autograd import graph_compile

    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: [])


def _save_seeds_and_sizes(graph: torch.fx.Graph) -> None:
    """Inductor's rewrite of a dropout inside a checkpoint marks too much for recomputation.

    In torch 2.11 that is a size, on which the partitioner then fails. In later releases it is the
    seeds, which then need a generator that a CUDA graph cannot follow.
    """
    for node in graph.nodes:
        if node.op == "placeholder" or node.target is torch.ops.prims.inductor_seeds.default:
            node.meta.pop("recompute", None)


def compile_with_inductor(module: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class SaveSeedsAndSizes(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            _save_seeds_and_sizes(graph)

        def uuid(self) -> str:
            return _save_seeds_and_sizes.__name__

    own_pass = {"joint_custom_post_pass": config.joint_custom_post_pass or SaveSeedsAndSizes()}
    return compile_fx(module, inputs, config_patches=options | own_pass)


def copies_of(tensors: list[Tensor]) -> Any:
    """Copies tensors of one dtype in a single launch."""
    return torch._foreach_mul(tensors, 1)


def unowned_alias(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that does not keep it allocated."""
    owner = tensor.untyped_storage()
    construct = torch._C._construct_storage_from_data_pointer
    storage = construct(owner.data_ptr(), tensor.device, owner.nbytes())
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.new_empty(0).set_(storage, *layout)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


# For the benchmark and the demo

# A fork server imports this ahead of its workers, since that takes seconds.
INDUCTOR_COMPILER_MODULE = "torch._inductor.compile_fx"


def spin_device(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def device_intervals(profile: Any) -> list[tuple[int, int]]:
    """When each kernel and copy began and ended, in ns. The public list takes seconds to build."""
    events = profile.profiler.kineto_results.events()
    on_device = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
    return [(each.start_ns(), each.end_ns()) for each in on_device]


def graph_breaks() -> dict[str, int]:
    """How often Dynamo has broken a graph in this process, by reason."""
    from torch._dynamo.utils import counters

    return dict(counters["graph_break"])


def compiled_graph_count() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def compile_backend(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def compile_backward_with_forward() -> None:
    """From now on, a backward graph is compiled with its forward rather than at its first call."""
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True


def set_compile_mode(mode: str) -> None:
    """From now on, Inductor works in this mode of `torch.compile`, under any backend."""
    from torch._inductor import config, list_mode_options

    for name, value in list_mode_options(mode).items():
        setattr(config, name, value)


def compile_in_process() -> None:
    """From now on, Inductor starts no pool of compiling processes."""
    from torch._inductor import config

    config.compile_threads = 1


def tune_on_device_copies() -> None:
    """From now on, Inductor times a kernel that works in place on copies that the device makes.

    Where those would raise the process's peak memory, it would time a transfer from the host too.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    autotuner: Any = CachingAutotuner
    autotuner.copy_args_to_cpu_if_needed = lambda *args, **kwargs: {}


def decorate_compiler(choosing: Any, timing: Any, compiling: Any = lambda same: same) -> None:
    """Decorates Inductor's choice of a product's kernel, and its timing of any kernel.

    `compiling` goes round a frame's compilation, and round the search for a kernel's best tiles.
    """
    from torch._dynamo import convert_frame
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache as Selector

    for owner, name, decorate in (
        (convert_frame, "_compile", compiling),
        (CachingAutotuner, "_coordinate_descent_tuning", compiling),
        (benchmarker, "benchmark_gpu", timing),
        (Selector, "benchmark_in_current_process", lambda bound: staticmethod(choosing(bound))),
    ):
        setattr(owner, name, decorate(getattr(owner, name)))
