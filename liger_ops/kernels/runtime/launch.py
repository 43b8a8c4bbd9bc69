"""Compiles and launches kernels.

Triton's JIT compiles again whenever an integer argument becomes 1 or a multiple of 16, which new
batch sizes do, and it spends longer binding arguments than a small kernel runs. So kernels go
through `triton.compile`, specialised only on what is stated here:

| Argument | Type in the kernel | Specialised on |
|---|---|---|
| tensor | pointer | dtype, alignment |
| an operand: `(tensor, strides, sizes)` | pointer, int64s, counts | dtype, their common alignment |
| int | a count: int32, or int64 from 2**30 | that type |
| float | float64, or float32 on a device without it | nothing |
| None | None | |

This relies on internals of Triton. If they change, `jit.py` takes over.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_library_defs.core.torch_internals import current_cuda_device, current_cuda_stream

from ...backend import INTERPRETING
from ...devices import DeviceProfile
from . import jit
from .tiling import VECTOR_BYTES, Tiling

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
TRITON_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}

# Below this, a count leaves room in int32 for the tile that overhangs it.
_NARROW_COUNT = 2**30
_STRIDES = slice(1, 4)

_variants: dict[tuple[Any, ...], "_Variant"] = {}
_through_jit = False


def compiled_variants() -> int:
    """How many kernel variants this process has loaded."""
    return len(_variants)


def describe(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """What the arguments specialise the kernel on, and the values to launch it with."""
    kinds: list[Any] = []
    values: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is tuple:
            tensor = arg[0]
            address = tensor.data_ptr()
            # The lowest bit that is set in the address or a stride is their common alignment.
            bits = address | VECTOR_BYTES
            if len(arg) == 1:
                kinds.append((tensor.dtype, bits & -bits, 1, False))
                values.append((address,))
                continue
            strides = arg[1] if len(arg) == 2 else arg[1] | arg[2] | arg[3]
            bits |= strides * tensor.itemsize
            wide = len(arg) > 4 and max(arg[4:]) >= _NARROW_COUNT
            kinds.append((tensor.dtype, bits & -bits, len(arg), wide))
            values.append((address, *arg[1:]))
        elif kind is float or arg is None:
            kinds.append(arg if arg is None else "fp64")
            values.append(arg)
        elif kind is int:
            kinds.append("i32" if -_NARROW_COUNT < arg < _NARROW_COUNT else "i64")
            values.append(arg)
        else:
            address = arg.data_ptr()
            bits = address | VECTOR_BYTES
            kinds.append((arg.dtype, bits & -bits))
            values.append(address)
    return tuple(kinds), values


class Kernel:
    """A Triton kernel whose parameters are run-time ones, then `T: Tiling`, then other constants.

    Its programs stride over the tiles, so any number of them gives the right result.
    """

    def __init__(self, function: Any, asserts: bool = False) -> None:
        # What profilers show, such as liger_norms_forward_held. The whole path keeps it unique.
        module = function.__module__.rpartition(".kernels.")[2].replace(".", "_")
        self.name = f"liger_{module}_{function.__name__.lstrip('_')}"
        self.source, self.function = function, triton.jit(function, repr=lambda _: self.name)
        self.asserts = asserts

    def __call__(
        self, device: torch.device, tiles: int, args: Sequence[Any], T: Tiling, *constants: Any
    ) -> int:
        """Launches on the device's current stream, and returns the number of programs."""
        programs = T.programs(tiles)
        if programs == 0:
            return 0
        if INTERPRETING:
            self.function[(programs,)](*args, T, *constants)
            return programs
        if _through_jit:
            return self._launch_through_jit(device, programs, args, T, constants)
        try:
            return self._launch_variant(device, programs, args, T, constants)
        except (AttributeError, TypeError) as error:
            # If the fault is ours or the caller's, this raises too, and nothing is switched.
            self._launch_through_jit(device, programs, args, T, constants)
            _switch_to_jit(error)
            return programs

    def _launch_variant(
        self,
        device: torch.device,
        programs: int,
        args: Sequence[Any],
        T: Tiling,
        constants: tuple[Any, ...],
    ) -> int:
        index = device.index
        if device.type != "cuda":
            # Other vendors' launchers differ inside, so these take Triton's public way.
            with torch.accelerator.device_index(index):
                variant, values = self._variant(device, args, T, constants)
                programs = min(programs, variant.most_programs)
                variant.compiled[(programs, 1, 1)](*values, T, *constants)
            return programs
        if current_cuda_device() != index:
            # Triton loads and launches on the current device.
            with torch.cuda.device(index):
                return self._launch_variant(device, programs, args, T, constants)
        variant, values = self._variant(index, args, T, constants)
        programs = min(programs, variant.most_programs)
        variant.launch(programs, current_cuda_stream(index), values, T, constants)
        return programs

    def _launch_through_jit(
        self,
        device: torch.device,
        programs: int,
        args: Sequence[Any],
        T: Tiling,
        constants: tuple[Any, ...],
    ) -> int:
        with torch.accelerator.device_index(device.index):
            jit.launch(self.source, self.name, programs, args, T, constants, self._options(T))
        return programs

    def _variant(
        self, where: Hashable, args: Sequence[Any], T: Tiling, constants: tuple[Any, ...]
    ) -> tuple["_Variant", list[Any]]:
        kinds, values = describe(args)
        key = (self, where, kinds, T, constants)
        variant = _variants.get(key)
        if variant is None:
            # Two threads may both compile it. Triton unloads a dropped one, so the first stays.
            variant = _variants.setdefault(key, _Variant(self.compile(kinds, T, constants), T))
        return variant, values

    def compile(
        self, kinds: Sequence[Any], T: Tiling, constants: Sequence[Any], target: Any = None
    ) -> Any:
        """Builds one variant, for the current device unless a `GPUTarget` is given."""
        types: list[Any] = []
        fixed: dict[tuple[int, ...], Any] = {}
        attributes: dict[tuple[int, ...], Any] = {}
        for at, kind in enumerate(kinds):
            if kind is None:
                types.append("constexpr")
                fixed[(at,)] = None
            elif isinstance(kind, str):
                types.append("fp32" if kind == "fp64" and not T.profile.float64 else kind)
            elif len(kind) == 2:
                types.append(f"*{_TYPE_NAMES[kind[0]]}")
                attributes[(at,)] = [["tt.divisibility", kind[1]]]
            else:
                dtype, alignment, length, wide = kind
                layout = (f"*{_TYPE_NAMES[dtype]}", *["i64"] * 3, *["i64" if wide else "i32"] * 2)
                types.append(layout[:length])
                attributes[(at, 0)] = [["tt.divisibility", alignment]]
                for stride in range(length)[_STRIDES]:
                    attributes[(at, stride)] = [["tt.divisibility", alignment // dtype.itemsize]]
        for value in (T, *constants):
            fixed[(len(types),)] = jit.as_constant(value)
            types.append("constexpr")
        signature = dict(zip(self.function.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(self.function, signature, fixed, attributes)
        compiled = triton.compile(source, target=target, options=self._options(T))
        if T.stages > 1 and compiled.metadata.shared > T.profile.staging_bytes:
            # A plan only estimates what the pipeline holds, and mixed dtypes can need more.
            return self.compile(kinds, replace(T, stages=T.stages - 1), constants, target)
        return compiled

    def _options(self, T: Tiling) -> dict[str, Any]:
        # Triton compiles device asserts only in debug mode, which also adds overflow checks.
        options: dict[str, Any] = {"debug": self.asserts, "sanitize_overflow": False}
        if T.registers:
            options["maxnreg"] = T.registers
        if T.dependent:
            options["launch_pdl"] = True
        options.update(T.profile.launch_options, num_warps=T.warps)
        if options.get("grf_mode") == "large":
            # Intel's Triton has this name for it from 3.6 on.
            options["grf_mode"] = "256"
        return options


def _switch_to_jit(error: Exception) -> None:
    global _through_jit
    _through_jit = True
    warnings.warn(
        f"liger_ops: Triton {triton.__version__} has changed the internals behind our launcher "
        f"({error}). Kernels now go through its JIT, which takes more host time and recompiles "
        "more often.",
        stacklevel=1,
    )


class _Variant:
    """One compiled form of a kernel, loaded on one device."""

    def __init__(self, compiled: Any, T: Tiling) -> None:
        self.compiled = compiled
        # The first use of `run` loads the binary, which gives it a handle and a register count.
        self.run = compiled.run
        self.most_programs = T.profile.max_programs
        if T.programs_per_core:
            self.most_programs = T.profile.cores * _resident_programs(compiled, T.warps, T.profile)

    def launch(
        self, programs: int, stream: int, values: list[Any], T: Tiling, constants: Sequence[Any]
    ) -> None:
        compiled = self.compiled
        if _profiler_attached():
            compiled[(programs, 1, 1)](*values, T, *constants, stream=stream)
            return
        handles = (stream, compiled.function, compiled.packed_metadata, None, None, None)
        self.run(programs, 1, 1, *handles, *values, T, *constants)


def _profiler_attached() -> bool:
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def _resident_programs(compiled: Any, warps: int, profile: DeviceProfile) -> int:
    """How many programs a core holds at once. More would wait their turn, leaving a ragged end."""
    fits = profile.threads_per_core // (warps * profile.warp_size)
    if profile.registers_per_core:
        # A warp takes its registers, in eights for each thread, from one quarter of the core's.
        per_warp = -(-max(compiled.n_regs, 1) // 8) * 8 * profile.warp_size
        resident_warps = profile.registers_per_core // 4 // per_warp * 4
        fits = min(fits, resident_warps // warps)
    if profile.staging_bytes:
        # Each program takes a kilobyte of shared memory on top of its own.
        fits = min(fits, (profile.staging_bytes + 1024) // (compiled.metadata.shared + 1024))
    return max(fits, 1)


def kernel(function: Any) -> Kernel:
    return Kernel(function)


def asserting_kernel(function: Any) -> Kernel:
    return Kernel(function, asserts=True)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
