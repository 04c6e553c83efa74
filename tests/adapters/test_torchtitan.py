"""torchtitan's own trainer, on two gloo ranks."""

import sys

import pytest

from tests.support.launching import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.xdist_group("torchtitan"),
    pytest.mark.skipif(sys.platform != "linux", reason="torchtitan is installed only on Linux."),
]
# Their module is not imported here, since importing torchtitan changes torch.
NAMES = [
    "muon_with_a_guard_skips_a_spike_and_resumes-fsdp",
    "muon_with_a_guard_skips_a_spike_and_resumes-pipeline",
    "a_run_of_torchtitans_adamw_goes_on_with_a_guard-pipeline",
    "a_guard_and_narrow_state_are_added_at_a_resume-fsdp",
    "settings_that_a_chain_replaces_are_refused-fsdp",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.support.torchtitan_ranks", 2, NAMES, tmp_path_factory.mktemp("torchtitan"))


@pytest.mark.parametrize("name", NAMES)
def test_scenario_passes_on_every_rank(outcomes, name):
    if outcomes[name] != "passed":
        pytest.fail(outcomes[name], pytrace=False)
