"""The real DeepSpeed on two gloo ranks: alone, under accelerate and under Trainer."""

import sys

import pytest

from tests.support import deepspeed_ranks
from tests.support.launching import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.xdist_group("deepspeed"),
    pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux."),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch(deepspeed_ranks.__name__, 2, list(deepspeed_ranks.SCENARIOS), tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("name", deepspeed_ranks.SCENARIOS)
def test_scenario_passes_on_every_rank(outcomes, name):
    if outcomes[name] != "passed":
        pytest.fail(outcomes[name], pytrace=False)
