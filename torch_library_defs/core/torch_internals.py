"""Private torch APIs that tell about, or take part in, the trace under way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def data_dependent_size(fake: Any, at_least: int) -> int:
    """A new unbacked size, even where Dynamo was not told to allow them."""
    from torch._library.fake_impl import allocate_size

    if fake.device.type != "cpu" and torch.__version__ < "2.14":
        from torch._inductor import config

        # Left to choose this for an unbacked size, Inductor raises. It chooses after the trace
        # has ended, so the setting has to stay.
        if config.triton.mix_order_reduction_split_size is None:
            config.triton.mix_order_reduction_split_size = 32
    return allocate_size(fake.fake_mode.shape_env, at_least)


def config_setter(config: Any, **values: Any) -> Callable[[], Callable[[], None]]:
    """Returns a function that sets the values and returns their undoing, faster than `patch`."""
    return config._make_closure_patcher(**values)


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@constant_while_tracing
def has_data_dependent_sizes() -> bool:
    """Whether the graph that Dynamo is tracing holds any so far."""
    mode = torch._guards.TracingContext.get().fake_mode
    return (
        mode is not None
        and mode.shape_env is not None
        and mode.shape_env.unbacked_symint_counter > 0
    )


@constant_while_tracing
def _traces_for_static_shapes() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    # In traced code, torch 2.11 answers True to this whether it exports or not.
    if torch.compiler.is_exporting():
        return True
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = getattr(backend, "config", None)
    if isinstance(options, dict) and "triton.cudagraphs" in options:
        return options["triton.cudagraphs"]
    return config.triton.cudagraphs or getattr(backend, "compiler_name", None) == "cudagraphs"


def needs_static_shapes(tensor: Tensor) -> bool:
    """Whether the work on this tensor is bound for a CUDA graph or an export, or has no data."""
    if torch.compiler.is_dynamo_compiling():
        return _traces_for_static_shapes()
    if tensor.is_meta or type(tensor) is not Tensor or torch._C._are_functorch_transforms_active():
        return True
    return torch.jit.is_tracing() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
