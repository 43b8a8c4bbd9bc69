"""The graphs that a compiler is handed. EXPECTTEST_ACCEPT=1 rewrites the snapshots."""

# ruff: noqa: E501

import torch
from expecttest import assert_expected_inline
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from tests.support.checks import run
from tests.support.inputs import Maker
from tests.support.op_table import OP


def traced(name, wanted=None, only_liger=False, **options):
    """The calls in the forward and backward graphs that a compiler is handed."""
    op, lines = OP[name], []

    def describe(value):
        if not isinstance(value, torch.fx.Node):
            return repr(value)
        example = value.meta["val"]
        return f"{str(example.dtype).removeprefix('torch.')}{list(example.shape)}"

    def compiler(graph, _):
        lines.append("backward:" if lines else "forward:")
        for node in graph.graph.nodes:
            namespace = getattr(node.target, "namespace", None)
            if only_liger and namespace == "liger":
                lines.append(f"  {node.target}")
            elif namespace and not only_liger:
                lines.append(f"  {node.target}({', '.join(map(describe, node.args))})")
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler)
    compiled = torch.compile(lambda **a: op.function(**a), backend=backend, fullgraph=True)
    run(compiled, op.sample(Maker("cpu"), **options), wanted=wanted)
    return "\n".join(lines)


def test_graphs_of_rms_norm(reference):
    assert_expected_inline(
        traced("rms_norm"),
        """\
forward:
  liger.rms_norm.default(float32[2, 5, 64], float32[64])
backward:
  liger.rms_norm_backward.default(float32[2, 5, 64], 3, float32[2, 5, 64], float32[64])""",
    )


def test_graphs_of_rms_norm_with_a_frozen_weight(reference):
    assert_expected_inline(
        traced("rms_norm", wanted=["x"]),
        """\
forward:
  liger.rms_norm.default(float32[2, 5, 64], float32[64])
backward:
  liger.rms_norm_backward.default(float32[2, 5, 64], 1, float32[2, 5, 64], float32[64])""",
    )


def test_graphs_of_swiglu(reference):
    assert_expected_inline(
        traced("swiglu"),
        """\
forward:
  liger.swiglu.default(float32[2, 5, 64], float32[2, 5, 64])
backward:
  liger.swiglu_backward.default(float32[2, 5, 64], 3, float32[2, 5, 64], float32[2, 5, 64])""",
    )


def test_graphs_of_rope(reference):
    assert_expected_inline(
        traced("rope", wanted=["q", "k"]),
        """\
forward:
  liger.rope.default(float32[2, 4, 5, 16], float32[2, 2, 5, 16], float32[2, 5, 16], float32[2, 5, 16])
backward:
  liger.rope_backward.default(float32[2, 4, 5, 16], float32[2, 2, 5, 16], 3, float32[2, 4, 5, 16], float32[2, 2, 5, 16], float32[2, 5, 16], float32[2, 5, 16])""",
    )


def test_ops_in_the_graphs_of_cross_entropy(reference):
    assert_expected_inline(
        traced("cross_entropy", only_liger=True, weighted=False),
        """\
forward:
  liger.cross_entropy_rows.default
backward:
  liger.cross_entropy_rows_backward.default""",
    )


def test_ops_in_the_graphs_of_the_fused_loss(reference):
    def graphs(reduction):
        name = "fused_linear_cross_entropy"
        return traced(name, only_liger=True, weighted=False, reduction=reduction)

    assert_expected_inline(
        graphs("mean"),
        """\
forward:
  liger.linear_cross_entropy_total.default
backward:""",
    )
    assert_expected_inline(
        graphs("none"),
        """\
forward:
  liger.linear_cross_entropy_early.default
backward:
  liger.linear_cross_entropy_rows_backward.default""",
    )
