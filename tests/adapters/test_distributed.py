"""Starts gloo ranks on loopback, once for each world size. The scenarios are in ranks.py."""

import functools

import pytest

from tests.support import ranks, run_ranks
from tests.support.launching import launch
from tests.support.runs import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(folder):
    @functools.cache
    def on(world):
        if world == 3:
            on(2)  # It resumes what two ranks have saved.
        return launch(run_ranks.__name__, world, list(ranks.SCENARIOS[world]), folder)

    return on


def test_common_scenarios_pass_on_two_ranks(tmp_path):
    names = ["ddp-adamw", "fsdp2-adamw-False", "distributed_checkpoint_resumes_exactly"]
    assert launch(run_ranks.__name__, 2, names, tmp_path) == dict.fromkeys(names, "passed")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("world", "name"), [(world, name) for world, names in ranks.SCENARIOS.items() for name in names]
)
def test_scenario_passes_on_every_rank(outcomes, world, name):
    if (outcome := outcomes(world)[name]) != "passed":
        pytest.fail(outcome, pytrace=False)


@pytest.mark.exhaustive
def test_fault_on_one_rank_fails_that_scenario_alone(tmp_path):
    names = ["fails_on_one_rank", "sums", "crashes_while_the_other_is_busy"]
    failed, summed, crashed = launch("tests.support.faulty_ranks", 2, names, tmp_path).values()
    assert "Only this rank is wrong." in failed.partition("Rank 1 exited with 1")[2]
    assert summed == "passed"
    assert "Rank 1 was ended by SIGKILL" in crashed
    assert "most recent call" in crashed.partition("Rank 1")[0]  # Where the other was.


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_rank_checkpoint_resumes_on_one_rank_into_a_spike(outcomes, folder):
    outcomes(2)
    net, opt = ranks.train(*ranks.load_checkpoint(ranks.model(), folder), range(4, 6))
    assert opt.metrics["skipped"] == 1
    expected, _ = ranks.alone(ranks.stack("adafactor"), range(7))
    assert_close(ranks.train(net, opt, [6])[0].state_dict(), expected.state_dict())
