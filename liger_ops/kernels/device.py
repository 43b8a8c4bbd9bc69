"""What tile planning knows about a device."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class DeviceProfile:
    cores: int
    warp_size: int = 32
    max_threads: int = 1024
    max_programs: int = 2**31 - 1
    threads_per_core: int = 2048
    registers_per_core: int = 65536
    # Shared memory, through which Triton pipelines the loads of a loop.
    staging_bytes: int = 0
    # Whether one instruction can ask for a whole row to be brought into L2.
    bulk_prefetch: bool = False


_registered: dict[str, DeviceProfile] = {}


def set_profile(device_type: str, profile: DeviceProfile) -> None:
    _registered[device_type] = profile
    profile_of.cache_clear()


@cache
def profile_of(device: torch.device) -> DeviceProfile:
    if device.type in _registered:
        return _registered[device.type]
    if device.type != "cuda":
        # The interpreter: few cores, so that small inputs also loop and sum partial results.
        return DeviceProfile(cores=2, threads_per_core=256)
    properties: Any = torch.cuda.get_device_properties(device)
    nvidia = torch.version.hip is None
    return DeviceProfile(
        cores=properties.multi_processor_count,
        warp_size=properties.warp_size,
        max_programs=2**31 - 1 if nvidia else 2**21,
        threads_per_core=properties.max_threads_per_multi_processor,
        staging_bytes=properties.shared_memory_per_block_optin if nvidia else 0,
        bulk_prefetch=nvidia and properties.major >= 9,
    )
