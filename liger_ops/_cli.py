"""What the commands of `python -m liger_ops` share."""

import argparse
import platform
from importlib import metadata

import torch

import liger_ops
from liger_ops import backend


class CommandError(Exception):
    """A problem that the user can fix. It is shown as one line, without a traceback."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def accelerator() -> torch.device:
    """The machine's accelerator of any kind, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def environment(device: torch.device) -> dict[str, str]:
    """The versions and hardware that a bug report or a benchmark result needs."""
    return {
        "liger_ops": liger_ops.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": backend.TRITON_VERSION,
        "liger-kernel": _version("liger-kernel"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "implementation": liger_ops.implementation(device),
    }
