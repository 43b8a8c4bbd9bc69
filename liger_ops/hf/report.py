"""What `patch` replaced, and what it left and why."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One part of a model, which was either replaced or left."""

    kind: str
    """The argument of `patch` that switches this kind of part on and off."""
    path: str
    """The module's name in `model.named_modules()`."""
    module: str
    """The name of the module's class."""
    detail: str
    """The op that now runs, or the reason why none does."""


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` returns. Printing it groups the entries that differ only in their path."""

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __repr__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Left", self.left)])


def _section(title: str, entries: tuple[Entry, ...]) -> list[str]:
    if not entries:
        return [f"{title}: nothing"]
    paths = defaultdict(list)
    for entry in entries:
        paths[entry.kind, entry.module, entry.detail].append(entry.path or "the model")
    lines = [f"{title}:"]
    for (kind, module, detail), found in sorted(paths.items()):
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        lines.append(f"  {kind:<12} {module} ({found[0]}{more}): {detail}")
    return lines
