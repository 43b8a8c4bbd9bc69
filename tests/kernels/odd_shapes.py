"""Forward and backward of every op on its record's `odd_shapes`, which fill no tile.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python tests/kernels/odd_shapes.py [I N]

With I and N, it runs every N-th case from case I on. Without the caching allocator every tensor is
an allocation of its own, so the sanitizer sees a step past its end. Without a GPU, set
TRITON_INTERPRET=1.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The checkout.

import torch

import liger_ops
from tests.support.checks import run, runnable
from tests.support.inputs import Maker
from tests.support.op_table import OP

CASES = [(op, shape) for op in OP.values() for shape in op.odd_shapes]


def main(first=0, step=1):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if liger_ops.implementation(device) == "reference":
        sys.exit("No kernel would run: use a GPU, or set TRITON_INTERPRET=1.")
    for op, shape in CASES[first::step]:
        maker = Maker(device, runnable(shape.dtype, device), layouts=[shape.layout])
        arguments = op.sample(maker, shape.batch, shape.seq, **shape.options)
        runs = [run(op.function, arguments, maker, wanted) for wanted in op.trained]
        case = f"{op.name} {maker.dtype} {shape.layout} {shape.batch}x{shape.seq} {shape.options}"
        # The gaps in a strided input hold NaN, so a stray read inside its buffer shows too.
        for what, value in (item for values in runs for item in values.items()):
            assert value.cpu().isfinite().all(), f"{case}: {what} is not finite"
        print(f"ok {case}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
