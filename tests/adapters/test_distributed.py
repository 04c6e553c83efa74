"""Starts gloo ranks on loopback, once for each world size. The scenarios are in ranks.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ranks, run_ranks
from tests.support.runs import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folders = {}

    def folder_of(world):
        if world not in folders:
            if world == 3:
                folder_of(2)  # It resumes what two ranks have saved.
            folders[world] = tmp_path_factory.mktemp("ranks")
            env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            command = [sys.executable, "-m", "tests.support.run_ranks", str(world)]
            processes = [subprocess.Popen([*command, str(rank), folders[world]], env=env) for rank in range(world)]
            try:
                assert [process.wait(timeout=1200) for process in processes] == [0] * world
            finally:
                for process in processes:
                    process.kill()
        return folders[world]

    return folder_of


@pytest.mark.parametrize(
    ("world", "name"), [(world, name) for world, names in run_ranks.ranks.SCENARIOS.items() for name in names]
)
def test_scenario_passes_on_every_rank(finished, world, name):
    for rank in range(world):
        result = json.loads((finished(world) / f"{rank}.json").read_text()).get(name, "It was not reached.")
        assert result == "passed", result


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_rank_checkpoint_resumes_on_one_rank_into_a_spike(finished):
    net, opt = ranks.train(*ranks.load_checkpoint(ranks.model(), finished(2)), range(4, 6))
    assert opt.metrics["skipped"] == 1
    expected, _ = ranks.alone(ranks.stack("adafactor"), range(7))
    assert_close(ranks.train(net, opt, [6])[0].state_dict(), expected.state_dict())
