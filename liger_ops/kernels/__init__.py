"""Triton kernels. Importing this package attaches them to the ops."""

import importlib
import pkgutil

from torch_library_defs.core.moved import keep_old_paths

# Every family here is found without being listed.
__all__ = [found.name for found in pkgutil.iter_modules(__path__) if found.name != "runtime"]
for _family in __all__:
    importlib.import_module(f"{__name__}.{_family}")

keep_old_paths(
    __name__,
    {
        "buffered": "runtime.buffered",
        "cross_entropy": "losses.cross_entropy",
        "elementwise": "runtime.elementwise",
        "functions": "runtime.math_functions",
        "head_parts": "rotary.whole_head",
        "launch": "runtime.launch",
        "norm_backward": "norms.backward",
        "norm_forward": "norms.forward",
        "norm_math": "norms.norm_math",
        "partial_sums": "runtime.partial_sums",
        "planning": "runtime.tiling",
        "qk_norm_rope": "rotary.qk_norm_rope",
        "rotary_math": "rotary.rotary_math",
        "rows": "runtime.rows",
        "softmax_rows": "losses.cross_entropy",
        "tiling": "runtime.tiling",
        "tvd": "losses.tvd",
        "unnormalized_rows": "losses.one_pass",
    },
)
