"""The most bytes that a kernel's tensors take at once, read from Triton's device-neutral IR.

This models a core that keeps every tensor in one buffer. Addresses and the masks of loads and
stores take no room, since they become transfers, and neither do repeated scalars. Each load and
store in a loop has a second buffer for as long as the loop runs.
"""

import math
import re
from dataclasses import dataclass

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

TENSOR = re.compile(r"tensor<((?:\d+x)+)(b?f|i)(\d+)>")
SCALARS = {"arith.constant", "tt.splat"}
LOOPS = {"scf.for", "scf.while"}


def neutral_ir(source, options):
    """The IR after inlining, before any vendor's passes. Any backend can build it."""
    target = GPUTarget("cuda", 80, 32)
    backend = make_backend(target)
    options, context, stages = backend.parse_options(options), ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    return stages["ttir"](module, {})


@dataclass
class Span:
    first: int
    last: int
    size: int = 0


def _size(value):
    found = TENSOR.fullmatch(str(value.get_type()))
    return math.prod(map(int, found[1][:-1].split("x"))) * -(-int(found[3]) // 8) if found else 0


def _is_float(value):
    found = TENSOR.fullmatch(str(value.get_type()))
    return bool(found) and found[2] != "i"


def _results(op):
    return [op.get_result(i) for i in range(op.get_num_results())]


def _data_operands(op):
    operands = [op.get_operand(i) for i in range(op.get_num_operands())]
    return {"tt.load": [], "tt.store": operands[1:2]}.get(op.get_name(), operands)


def _loop_spans(ops):
    """The first and last op of each loop. A walk visits an op after those inside it."""
    first_in, loops = {}, []
    for at, op in enumerate(ops):
        regions = [op.get_region(i).id() for i in range(op.get_num_regions())]
        first = min((first_in.get(region, at) for region in regions), default=at)
        if op.get_name() in LOOPS:
            loops.append(Span(first, at))
        if op.get_block() is not None:
            first_in.setdefault(op.get_block().get_parent().id(), first)
    return loops


def _data(ops):
    """The floating tensors, and the indices and masks that they are computed from."""
    data = set()
    for op in reversed(ops):
        data.update(value.id() for value in _results(op) if _is_float(value))
        if op.get_name() == "tt.store" or any(value.id() in data for value in _results(op)):
            data.update(value.id() for value in _data_operands(op))
    return data


def peak_bytes(module):
    ops = []
    module.walk(ops.append)
    loops, data, values, extra = _loop_spans(ops), _data(ops), {}, []
    for at, op in enumerate(ops):
        name, around = op.get_name(), [loop for loop in loops if loop.first <= at < loop.last]
        for value in _data_operands(op):
            if span := values.get(value.id()):
                # A value from before a loop is needed in every turn of it.
                ends = [loop.last for loop in around if span.first < loop.first]
                span.last = max(span.last, at, *ends)
        # What a loop carries is live from its start.
        first = next((loop.first for loop in loops if loop.last == at), at)
        for value in _results(op):
            if value.id() in data and name not in SCALARS:
                values[value.id()] = Span(first, at, _size(value))
        if name in ("tt.load", "tt.store") and around:
            moved = op.get_result(0) if name == "tt.load" else op.get_operand(1)
            extra.append(Span(around[0].first, around[0].last, _size(moved)))
    spans = [*values.values(), *extra]
    return max(sum(s.size for s in spans if s.first <= at <= s.last) for at in range(len(ops)))
