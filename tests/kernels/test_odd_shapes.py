"""The script that runs under compute-sanitizer keeps working, and reaches every op."""

import pytest
import torch
from support.op_table import OP

from kernels import odd_shapes

SHARES = 8


def test_every_op_has_a_case():
    assert {case[0] for case in odd_shapes.CASES} == set(OP)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="on a GPU, run the script under the sanitizer"
)
@pytest.mark.parametrize("share", range(SHARES))
def test_cases_run_in_the_interpreter(share, kernels, capsys):
    odd_shapes.main(share, SHARES)
    assert capsys.readouterr().out.count("ok ") == len(odd_shapes.CASES[share::SHARES])
