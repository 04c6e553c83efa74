import pytest

from tests.support import sim_ranks
from tests.support.launching import launch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch(sim_ranks.__name__, 2, list(sim_ranks.SCENARIOS), tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", sim_ranks.SCENARIOS)
def test_scenario_passes_on_both_ranks(outcomes, name):
    if outcomes[name] != "passed":
        pytest.fail(outcomes[name], pytrace=False)
