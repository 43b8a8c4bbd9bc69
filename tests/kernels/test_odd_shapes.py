"""The script that runs under compute-sanitizer on a GPU also works in the interpreter."""

import pytest

from tests.kernels.odd_shapes import CASES, main

IDS = [f"{op.name}-{shape.options['width']}-{shape.layout}" for op, shape in CASES]


@pytest.mark.parametrize("index", range(len(CASES)), ids=IDS)
def test_cases_run_in_the_interpreter(index, interpreted, capsys):
    main(first=index, step=len(CASES))
    assert capsys.readouterr().out.count("ok ") == 1
