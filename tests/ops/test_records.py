"""Every public op has a record, and no record leaves a generic test with nothing to check."""

import torch

import liger_ops
from tests.support.checks import floating, tensors
from tests.support.inputs import Maker
from tests.support.op_table import OPS, each_op


def test_every_public_op_has_a_record():
    public = [name for name in liger_ops.__all__ if hasattr(torch.ops.liger, name)]
    assert public and sorted(public) == sorted(op.name for op in OPS)


@each_op()
def test_a_record_has_cases_of_every_kind(op):
    assert op.bad and op.odd_shapes and op.many_tiles and op.full_tiles and op.shardings
    assert op.per_token and floating(op.sample(Maker("cpu")))


@each_op()
def test_a_record_names_tensors_of_its_sample(op):
    arguments = op.sample(Maker("cpu"))
    named = {*op.per_token, *op.never_saves, *op.may_be_plain}
    named.update(filter(None, (op.rounds_like, op.indices, op.labels, op.class_weights)))
    for sharding in op.shardings:
        dims = op.sharded_dims(sharding, arguments)
        assert dims, sharding
        named.update(dims)
    assert named <= tensors(arguments).keys()
