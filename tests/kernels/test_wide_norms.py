"""The norms' backward on rows that are read twice, or that a team of programs shares."""

from dataclasses import replace

import pytest
import torch

import liger_ops
from tests.support.checks import check
from tests.support.inputs import F16, F32, Maker
from tests.support.op_table import OP
from tests.support.profiles import PROFILES

LAYER_NORM = OP["layer_norm"]


@pytest.fixture
def teams(request, kernels, device, monkeypatch):
    """In the interpreter no other program is running, so each one summarises missing segments."""
    from liger_ops.kernels.runtime.launch import Kernel

    launch, seen = Kernel.__call__, []

    def watched(kernel, device, tiles, args, T, *constants):
        seen.append(T.peers)
        return launch(kernel, device, tiles, args, T, *constants)

    monkeypatch.setattr(Kernel, "__call__", watched)
    if device.type == "cpu":
        cores = getattr(request, "param", 5)
        liger_ops.enable_triton("cpu", replace(PROFILES["sm_80"], cores=cores))
    elif torch.version.hip or device.type != "cuda":
        pytest.skip("only NVIDIA's programs work in teams")
    yield
    liger_ops.enable_triton(device.type)
    assert any(seen)


def with_uneven_rows(device, dtype, width):
    """The first columns of a row tell little about its mean."""
    arguments = LAYER_NORM.sample(Maker(device, dtype), 1, 3, width=width)
    x = arguments["x"][0]
    x[0] += 100
    x[1, :4096] += 100
    x[2, 0] = 1000
    return arguments


def test_a_row_that_is_read_twice_keeps_its_variance(kernels, device):
    check(LAYER_NORM, with_uneven_rows(device, F32, 10000))


def test_a_team_keeps_a_rows_variance(teams, device):
    check(LAYER_NORM, with_uneven_rows(device, F32, 10248))


# Eight cores hold two teams, and two programs that belong to neither.
@pytest.mark.parametrize("teams", [8], indirect=True)
def test_teams_share_the_rows(teams, device):
    rows = 3 if device.type == "cpu" else 500
    check(LAYER_NORM, LAYER_NORM.sample(Maker(device, F16, F32, ["packed"]), 1, rows, width=18440))


@pytest.mark.parametrize(
    ("name", "options"), [("rms_norm", {"affine": False}), ("fused_add_rms_norm", {"offset": 1.0})]
)
def test_teams_of_rms_norm(name, options, teams, device):
    check(OP[name], OP[name].sample(Maker(device, F16), 1, 3, width=24584, **options))
