"""What the generic tests need to know about an op.

A record is written apart from the library's own declarations, so that it can check them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

import liger_ops
from tests.support.inputs import BF16, F32, Maker

WIDTHS = (64, 7, 160, 1153)


@dataclass(frozen=True)
class Bad:
    """A bad call: the standard sample with `argument` replaced by `value`, or by `value(old)`."""

    argument: str
    value: object
    error: type[Exception] = ValueError

    def apply(self, arguments):
        old = arguments.get(self.argument)
        return {**arguments, self.argument: self.value(old) if callable(self.value) else self.value}


class OddShape:
    """A sample that fills no tile. `layout` is one of `support.inputs.LAYOUTS`."""

    def __init__(self, dtype, layout, batch, seq, **options):
        self.dtype, self.layout = dtype, layout
        self.batch, self.seq, self.options = batch, seq, options


@dataclass(frozen=True, kw_only=True)
class OpRecord:
    """The fields with defaults suit an elementwise op."""

    # The op as a user would write it in eager PyTorch, under the op's name. In float64 it gives
    # the true value. In the dtype under test it gives the error that the op may double.
    formula: Callable
    # `build(maker, batch, seq, **options)` returns the op's arguments by name.
    build: Callable[..., dict]
    # The values that tests draw for each of `build`'s options, of which one is "width". The first
    # values make the standard sample. Every new width compiles kernels on a GPU, so list few.
    options: dict[str, tuple]
    # The arguments that hold a value for each token, unlike weights and tables.
    per_token: tuple[str, ...]
    bad: tuple[Bad, ...]
    # The schemas of the op and of its inner and backward ops, which exported programs name.
    # Each starts on a new line.
    schemas: str
    # The ways to shard the op under DTensor. Each gives the dimension that it shards in every
    # argument that is not replicated, as a dict or as a function of the arguments. Tests that
    # try only one take the last.
    shardings: dict[str, dict | Callable]

    # For an op that is not public, and that only some tests take, the function that calls it.
    inner: Callable | None = None

    # Samples for compute-sanitizer, which also run in the interpreter.
    odd_shapes: tuple[OddShape, ...] = (
        OddShape(BF16, "contiguous", 3, 7, width=1153),
        OddShape(F32, "unaligned", 3, 7, width=7),
    )
    # Samples of one sequence that have more tiles than a simulated device has programs.
    many_tiles: tuple[dict, ...] = (dict(seq=7, width=2520),)
    # Options to compile ahead of time beside the standard ones: those that reach other kernels,
    # or the plans with the most threads and shared memory.
    ahead_of_time: tuple[dict, ...] = ()
    # Options that fill a tile and make each kernel keep the most values live.
    full_tiles: tuple[dict, ...] = (dict(width=4096),)
    # The inputs that get gradients in each run of those samples. None stands for all.
    trained: tuple[list[str] | None, ...] = (None,)

    # Each token gives one row of `width` values in the results, whatever the leading dimensions.
    rowwise: bool = True
    # The op holds a GEMM, whose operands share a dtype.
    gemm: bool = False
    # Its kernels use `tl.dot`, so a device without `matrix_units` runs PyTorch's products.
    uses_matrix_units: bool = False
    # It has no plans for a core that works in one buffer, where its reference runs.
    needs_registers: bool = False
    # The argument to whose dtype the op may round between its stages. Wider results are no more
    # precise than that.
    rounds_like: str | None = None
    # `cancelling(truth, upstream)` gives, for values by name, the size of terms that may cancel.
    cancelling: Callable[..., dict] | None = None
    # The argument whose values are indices.
    indices: str | None = None
    # The first index that is out of range.
    index_bound: Callable[[dict], int] = lambda arguments: len(arguments["weight"])
    # The arguments of a loss that hold its labels, and that weigh its classes.
    labels: str | None = None
    class_weights: str | None = None
    # Under vmap the op is called once for each index, rather than once for all of them.
    vmap_loops: bool = False

    # Backward may save the inputs, less `never_saves`. Beyond them it saves the result at index
    # `saves_result`, and may save any tensor for which `may_save(tensor, arguments)` is true.
    never_saves: tuple[str, ...] = ()
    saves_result: int | None = None
    may_save: Callable[..., bool] = lambda tensor, arguments: False

    # The arguments that may stay plain tensors when the others are DTensors.
    may_be_plain: tuple[str, ...] = ()
    # `all_reduces(arguments, sharding, trains_class_weights)` counts the scalars that ranks sum.
    all_reduces: Callable[..., int] = lambda arguments, sharding, trains_class_weights: 0

    @property
    def name(self):
        return self.formula.__name__

    @property
    def family(self):
        """The name of the module that holds the record."""
        return self.formula.__module__.rpartition(".")[2]

    @property
    def rotary(self):
        """Rotary ops take q and k, and their results keep those inputs' order in memory."""
        return self.family == "rotary"

    @property
    def kernel_dtype(self):
        """A dtype for which a GPU runs the op's kernels."""
        return BF16 if self.uses_matrix_units else F32

    @property
    def function(self):
        return self.inner or getattr(liger_ops, self.name)

    @property
    def raw(self):
        return getattr(torch.ops.liger, self.name)

    @property
    def pinned_schemas(self):
        texts = re.split(r"\n *(?=\w+\()", self.schemas.strip())
        return [torch._C.parse_schema(f"liger::{' '.join(text.split())}") for text in texts]

    def has_kernels(self, profile):
        if self.needs_registers and profile.buffer_bytes:
            return False
        return profile.matrix_units or not self.uses_matrix_units

    def variant(self, index):
        """Each option's value at `index`, which wraps around."""
        return {name: values[index % len(values)] for name, values in self.options.items()}

    def sample(self, maker: Maker, batch=2, seq=5, **options):
        return self.build(maker, batch, seq, **{**self.variant(0), **options})

    def sharded_dims(self, sharding, arguments):
        dims = self.shardings[sharding]
        return dims(arguments) if callable(dims) else dims


def by_token(*names):
    """The shardings of arguments whose shapes start with [batch, seq]."""
    return {"batch": dict.fromkeys(names, 0), "sequence": dict.fromkeys(names, 1)}


def by_token_or_column(*names):
    """The shardings of an elementwise op's arguments, of shape [batch, seq, width]."""
    return {**by_token(*names), "columns": dict.fromkeys(names, 2)}


def upcast(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def narrower(x):
    return x[..., :-1]


def as_integers(x):
    return x.long()


def as_floats(x):
    return x.float()
