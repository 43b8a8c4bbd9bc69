"""What tile planning knows about a device. One set of kernels serves them all."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

_SMALLEST_BUFFER = 32 * 1024
# The dtypes of x and of an adapter's products that the LoRA kernels take, and the highest rank.
_LORA_DTYPES = {(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float32)}
_MOST_LORA_RANK = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceProfile:
    """A device's limits. Start from `nvidia`, `amd`, `intel_xpu` or `ascend`, or state your own.

    Attributes:
        cores: units that each run programs: multiprocessors, compute units or vector cores.
        warp_size: threads in a warp.
        max_threads: threads in a program.
        max_programs: programs in a launch. Kernels stride over the rest of their tiles.
        threads_per_core, registers_per_core: what a core holds at once; 0 registers if unknown.
        staging_bytes: shared memory through which a program may pipeline its loads, or 0.
        bulk_prefetch: whether it has sm_90's instruction that brings a whole row into L2, and its
            dependent launches.
        buffer_bytes: for a core that keeps all its values in one buffer rather than in registers,
            that buffer's size, which then decides the tiles. 0 for a GPU.
        buffer_margin: the share of the buffer that plans may fill.
        float64: whether it computes in float64. If not, scalars are passed as float32.
        launch_options: more options for Triton's compiler.
        approximate_log: whether it has NVIDIA's instruction for an approximate logarithm.
        matrix_units: whether `tl.dot` runs fp16, bf16 and TF32 on units made for it.
    """

    cores: int
    warp_size: int = 32
    max_threads: int = 1024
    max_programs: int = 2**31 - 1
    threads_per_core: int = 2048
    registers_per_core: int = 0
    staging_bytes: int = 0
    bulk_prefetch: bool = False
    buffer_bytes: int = 0
    buffer_margin: float = 0.85
    float64: bool = True
    launch_options: Mapping[str, Any] = field(default_factory=dict)
    approximate_log: bool = False
    matrix_units: bool = False

    def __post_init__(self) -> None:
        for name in ("cores", "warp_size", "max_threads", "max_programs", "threads_per_core"):
            self._require_integer(name, 1)
        for name in ("registers_per_core", "staging_bytes", "buffer_bytes"):
            self._require_integer(name, 0)
        for name in ("warp_size", "max_threads"):
            self._require(name, "be a power of two", getattr(self, name).bit_count() == 1)
        self._require("max_threads", "be at least warp_size", self.max_threads >= self.warp_size)
        self._require("buffer_margin", "lie in (0, 1]", 0 < self.buffer_margin <= 1)
        self._require(
            "buffer_bytes",
            f"be 0, or leave at least {_SMALLEST_BUFFER} bytes within the margin",
            self.buffer_bytes == 0 or self.buffer_budget >= _SMALLEST_BUFFER,
        )
        options = dict(self.launch_options)
        self._require("launch_options", "leave num_warps to the plans", "num_warps" not in options)
        object.__setattr__(self, "launch_options", options)

    def _require(self, name: str, expected: str, holds: bool) -> None:
        if not holds:
            raise ValueError(f"DeviceProfile: {name} must {expected}, got {getattr(self, name)!r}")

    def _require_integer(self, name: str, least: int) -> None:
        value = getattr(self, name)
        self._require(name, f"be an int of at least {least}", type(value) is int and value >= least)

    @property
    def buffer_budget(self) -> int:
        return int(self.buffer_bytes * self.buffer_margin)

    @classmethod
    def nvidia(
        cls, cores: int, major: int, shared_bytes: int, threads_per_core: int = 2048
    ) -> "DeviceProfile":
        """`major` is the compute capability's, and `shared_bytes` the most a block can opt into."""
        return cls(
            cores=cores,
            threads_per_core=threads_per_core,
            registers_per_core=65536,
            staging_bytes=shared_bytes,
            bulk_prefetch=major >= 9,
            approximate_log=True,
            matrix_units=major >= 8,
        )

    @classmethod
    def amd(cls, cores: int, warp_size: int = 64, threads_per_core: int = 2048) -> "DeviceProfile":
        return cls(
            cores=cores,
            warp_size=warp_size,
            max_programs=2**21,  # HIP counts a launch's threads in 32 bits
            threads_per_core=threads_per_core,
            registers_per_core=131072,
        )

    @classmethod
    def intel_xpu(cls, cores: int, float64: bool = True) -> "DeviceProfile":
        """The large register file holds a row as an NVIDIA core does, for half as many threads."""
        return cls(
            cores=cores,
            max_programs=2**20,  # SYCL counts a launch's threads in an int
            threads_per_core=1024,
            float64=float64,
            launch_options={"grf_mode": "large"},
        )

    @classmethod
    def ascend(cls, vector_cores: int) -> "DeviceProfile":
        """A vector core has no threads: it runs one program, on tiles in its unified buffer."""
        return cls(
            cores=vector_cores,
            warp_size=1,
            max_threads=1,
            max_programs=vector_cores,
            threads_per_core=1,
            buffer_bytes=192 * 1024,
            float64=False,
        )


def _nvidia_or_amd(gpu: Any) -> DeviceProfile:
    cores, threads = gpu.multi_processor_count, gpu.max_threads_per_multi_processor
    if torch.version.hip is not None:
        return DeviceProfile.amd(cores, gpu.warp_size, threads)
    return DeviceProfile.nvidia(cores, gpu.major, gpu.shared_memory_per_block_optin, threads)


# For each type of device, its profile from what its `get_device_properties` returns.
BUILT_IN: dict[str, Callable[[Any], DeviceProfile]] = {
    "cuda": _nvidia_or_amd,
    "xpu": lambda xpu: DeviceProfile.intel_xpu(xpu.gpu_subslice_count, xpu.has_fp64),
    "npu": lambda npu: DeviceProfile.ascend(npu.vector_core_num),
}
# Few cores, so that small inputs also loop and sum partial results.
_INTERPRETER = DeviceProfile(cores=2, threads_per_core=256, matrix_units=True)
_registered: dict[str, DeviceProfile | None] = {}


def set_profile(device_type: str, profile: DeviceProfile | None) -> None:
    _registered[device_type] = profile
    profile_of.cache_clear()


@cache
def profile_of(device: torch.device) -> DeviceProfile:
    if registered := _registered.get(device.type):
        return registered
    if device.type not in BUILT_IN:
        return _INTERPRETER
    return BUILT_IN[device.type](getattr(torch, device.type).get_device_properties(device))


@cache
def has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether PyTorch's FlashAttention trains such heads on this device."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    if dtype not in (torch.float16, torch.bfloat16) or head_size % 8 or head_size > 256:
        return False
    # Between these sizes its backward pass needs more shared memory than most cards have.
    if 192 < head_size <= 224:
        return False
    capable = torch.cuda.get_device_capability(device) >= (8, 0)
    return capable and torch.backends.cuda.is_flash_attention_available()


@cache
def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's `grouped_mm` is one kernel here, rather than a loop that synchronises."""
    if device.type != "cuda" or torch.version.hip is not None or dtype is not torch.bfloat16:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


@cache
def least_rows_of_grouped_mm(device: torch.device, weight_size: int, has_adapter: bool) -> float:
    """Up to this mean number of rows for each expert, our products with its weight are faster."""
    if torch.cuda.get_device_capability(device)[0] != 9:  # Only Hopper has been measured.
        return 0
    if weight_size > 2**24:
        return 128
    # Ours add an adapter's term on the way, whereas after `grouped_mm` that takes another pass.
    return math.inf if has_adapter else 256


def has_lora_kernels(
    device: torch.device, dtype: torch.dtype, adapter_dtype: torch.dtype, rank: int
) -> bool:
    """Whether the narrow products of LoRA run as kernels of ours, rather than as PyTorch's."""
    suits = rank <= _MOST_LORA_RANK and (dtype, adapter_dtype) in _LORA_DTYPES
    return suits and profile_of(device).matrix_units
