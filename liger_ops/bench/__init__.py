"""`python -m liger_ops bench`. The command and its JSON are public; these modules are not."""

from torch_library_defs.core.moved import keep_old_paths

keep_old_paths(
    __name__,
    {
        name: f"single_ops.{name}"
        for name in ("formulas", "measure", "ops", "peers", "suites", "trial", "warm")
    },
)
