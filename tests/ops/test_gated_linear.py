"""The ops that run an activation and the linear layer after it."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from tests.ops.test_derivatives import over_inputs
from tests.ops.test_lora import aten_calls, products_with
from tests.support.checks import assert_identical, check, floating, record, run, runnable, with_grad
from tests.support.inputs import BF16, F16, F32, F64, LAYOUTS, Maker
from tests.support.op_table import OP, each_op

SWIGLU = OP["swiglu_linear"]
both = each_op("swiglu_linear", "geglu_linear")


@both
def test_error_bound(op, backend, device):
    dtypes = (F32, F16, runnable(BF16, device), F64)
    for index, layout in enumerate(LAYOUTS):
        maker = Maker(device, dtypes[index % len(dtypes)], layouts=[layout])
        check(op, op.sample(maker, **op.variant(index)))


@pytest.mark.parametrize(("batch", "seq", "width"), [(2, 0, 8), (2, 3, 0)])
def test_empty_inputs(batch, seq, width, backend, device):
    arguments = SWIGLU.sample(Maker(device), batch, seq, width=width)
    torch.testing.assert_close(run(SWIGLU.function, arguments), run(SWIGLU.formula, arguments))


def test_any_of_the_inputs_get_their_gradients(backend, device):
    arguments = SWIGLU.sample(Maker(device))
    names = floating(arguments)
    for needs in range(1, 2 ** len(names)):
        check(SWIGLU, arguments, wanted=[n for bit, n in enumerate(names) if needs >> bit & 1])


@both
def test_bad_arguments(op):
    for bad in op.bad:
        with pytest.raises(bad.error, match=bad.argument):
            op.function(**bad.apply(op.sample(Maker("cpu"))))


def test_second_derivatives_vmap_and_registration(reference):
    op = OP["geglu_linear"]
    arguments = op.sample(Maker("cpu", F64), seq=2, width=3, outputs=2)
    assert torch.autograd.gradgradcheck(
        *over_inputs(op.function, with_grad(arguments)), fast_mode=True
    )
    gate, up, *others = arguments.values()
    mapped = torch.vmap(lambda gate, up: op.function(gate, up, *others))(gate, up)
    torch.testing.assert_close(mapped, op.formula(**arguments))
    for func, args, kwargs, _ in record(op, arguments):
        trains = "backward" not in func.name()
        args = tree_map_only(torch.Tensor, lambda x, t=trains: x.detach().requires_grad_(t), args)
        assert set(torch.library.opcheck(func, args, kwargs).values()) == {"SUCCESS"}


def test_only_the_inputs_are_saved_and_the_result_can_be_edited(backend, device):
    arguments, saved = with_grad(SWIGLU.sample(Maker(device))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        SWIGLU.function(**arguments)
    assert list(map(id, saved)) == list(map(id, arguments.values()))
    edited = run(lambda **a: SWIGLU.function(**a).mul_(2), arguments)
    assert_identical(edited, run(lambda **a: SWIGLU.function(**a) * 2, arguments))


@pytest.mark.parametrize(("is_last", "products"), [(True, 2), (False, 3)])
def test_a_checkpoint_does_not_repeat_its_last_product(is_last, products, backend, device):
    def layer(**arguments):
        result = SWIGLU.function(**arguments)
        return result + 1 if is_last else result.sin()

    def recomputed(**arguments):
        return checkpoint(layer, use_reentrant=False, **arguments)

    arguments, found = SWIGLU.sample(Maker(device)), []
    calls = aten_calls(lambda: found.append(run(recomputed, arguments, wanted=["gate"])))
    assert_identical(found[0], run(layer, arguments, wanted=["gate"]))
    assert products_with(calls, arguments["weight"].shape) == products
