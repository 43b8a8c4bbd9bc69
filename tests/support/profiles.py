"""The profiles of real devices, for tests that plan, compile or simulate without them."""

from liger_ops import DeviceProfile

KB = 1024

PROFILES = {
    "sm_80": DeviceProfile.nvidia(108, 8, 163 * KB),
    "sm_86": DeviceProfile.nvidia(28, 8, 99 * KB, threads_per_core=1536),
    "sm_90": DeviceProfile.nvidia(132, 9, 227 * KB),
    "sm_100": DeviceProfile.nvidia(148, 10, 227 * KB),
    "gfx942": DeviceProfile.amd(304),
    "xpu": DeviceProfile.intel_xpu(56),
    "ascend": DeviceProfile.ascend(48),
}
