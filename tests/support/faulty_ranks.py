"""One gloo rank whose scenarios go wrong on purpose, to test `launching.py`."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from tests.support import launching


def sums():
    dist.all_reduce(total := torch.ones(1))
    assert total == dist.get_world_size()


def fails_on_one_rank():
    if dist.get_rank() == 1:
        pytest.fail("Only this rank is wrong.")


def crashes_while_the_other_is_busy():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


if __name__ == "__main__":
    launching.serve(lambda _, name: globals()[name], *sys.argv[1:])
