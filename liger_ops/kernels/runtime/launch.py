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
"""

from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from ...backend import INTERPRETING
from ...devices import DeviceProfile
from .tiling import VECTOR_BYTES, Tiling

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}
TRITON_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}

# Below this, a count leaves room in int32 for the tile that overhangs it.
_NARROW_COUNT = 2**30
_STRIDES = slice(1, 4)

_variants: dict[tuple[Any, ...], "_Variant"] = {}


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
        module = function.__module__.removeprefix("liger_ops.kernels.").replace(".", "_")
        self.name = f"liger_{module}_{function.__name__.lstrip('_')}"
        self.function = triton.jit(function, repr=lambda _: self.name)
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
        index = device.index
        if device.type != "cuda":
            # Other vendors' launchers differ inside, so these take Triton's public way.
            with torch.accelerator.device_index(index):
                variant, values = self._variant(device, args, T, constants)
                programs = min(programs, variant.most_programs)
                variant.compiled[(programs, 1, 1)](*values, T, *constants)
            return programs
        if torch._C._cuda_getDevice() != index:
            # Triton loads and launches on the current device.
            with torch.cuda.device(index):
                return self(device, tiles, args, T, *constants)
        variant, values = self._variant(index, args, T, constants)
        programs = min(programs, variant.most_programs)
        variant.launch(programs, torch._C._cuda_getCurrentRawStream(index), values, T, constants)
        return programs

    def _variant(
        self, where: Hashable, args: Sequence[Any], T: Tiling, constants: tuple[Any, ...]
    ) -> tuple["_Variant", list[Any]]:
        kinds, values = describe(args)
        key = (self, where, kinds, T, constants)
        variant = _variants.get(key)
        if variant is None:
            variant = _variants[key] = _Variant(self.compile(kinds, T, constants), T)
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
            fixed[(len(types),)] = _ConstantFields(value) if is_dataclass(value) else value
            types.append("constexpr")
        signature = dict(zip(self.function.arg_names, types, strict=True))
        source = ASTSource(self.function, signature, fixed, attributes)
        compiled = triton.compile(source, target=target, options=self._options(T))
        if T.stages > 1 and compiled.metadata.shared > T.profile.staging_bytes:
            # A plan only estimates what the pipeline holds, and mixed dtypes can need more.
            return self.compile(kinds, replace(T, stages=1), constants, target)
        return compiled

    def _options(self, T: Tiling) -> dict[str, Any]:
        # Triton compiles device asserts only in debug mode, which also adds overflow checks.
        options: dict[str, Any] = {"debug": self.asserts, "sanitize_overflow": False}
        if T.registers:
            options["maxnreg"] = T.registers
        options.update(T.profile.launch_options, num_warps=T.warps)
        if options.get("grf_mode") == "large":
            options["grf_mode"] = "256"  # its name in Intel's Triton from 3.6 on
        return options


class _ConstantFields:
    """A dataclass as the compiler needs it: with attributes that are `tl.constexpr`."""

    def __init__(self, fields: Any) -> None:
        self.fields = fields

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_") or name == "fields":
            raise AttributeError(name)
        return tl.constexpr(getattr(self.fields, name))

    def __repr__(self) -> str:
        return repr(self.fields)


class _Variant:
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
    if profile.staging_bytes:  # of which each program pays a kilobyte on top of its own
        fits = min(fits, (profile.staging_bytes + 1024) // (compiled.metadata.shared + 1024))
    return max(fits, 1)


def kernel(function: Any) -> Kernel:
    return Kernel(function)


def asserting_kernel(function: Any) -> Kernel:
    return Kernel(function, asserts=True)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
