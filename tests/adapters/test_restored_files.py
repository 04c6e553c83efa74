"""Released checkpoints of chains whose state is now stored otherwise."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import gradtx as gx
from tests.support.released_rules import restored_chains
from tests.support.runs import assert_close, assert_same_bits, saved_and_loaded

pytestmark = [
    pytest.mark.parametrize("name", restored_chains()),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def fixture(name):
    return torch.load(Path(__file__).parents[1] / "checkpoints" / f"format1_restored_{name}.pt", weights_only=True)


def model_and_optimizer(name, params):
    model = torch.nn.ParameterDict({key: param.clone() for key, param in params.items()}.items())
    return model, gx.Optimizer(model.named_parameters(), restored_chains()[name], compile=False)


def stepped(model, opt, grads):
    for key, grad in grads.items():
        model[key].grad = grad
    opt.step()
    return {key: param.detach() for key, param in model.items()}


def assert_goes_on(params, saved):
    """A step moves a weight by about 0.01. A 16-bit one may round the other way."""
    assert_close(params, saved["params_after"], atol=5e-5, rtol=2**-7 * (params["weight"].itemsize == 2))


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"convert_dtypes": True}], ids=str)
def test_checkpoint_goes_on_and_resumes_exactly_afterwards(name, options):
    saved = fixture(name)
    model, opt = model_and_optimizer(name, saved["params"])
    report = opt.load_state_dict(saved["optimizer"], **options)
    assert not (report and report.started)
    assert_goes_on(stepped(model, opt, saved["grads"]), saved)
    resumed = model_and_optimizer(name, model.state_dict())
    resumed[1].load_state_dict(saved_and_loaded(opt.state_dict()), **options)
    assert_same_bits(stepped(*resumed, saved["grads"]), stepped(model, opt, saved["grads"]))


@pytest.mark.parametrize("layout", ["nested", "flattened"])
def test_distributed_checkpoint_goes_on_and_resumes_exactly_afterwards(name, layout, tmp_path):
    saved = fixture(name)
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")

    def loaded(params, state, folder):
        dcp.save({"optimizer": state}, checkpoint_id=folder)
        model, opt = model_and_optimizer(name, params)
        own = {"optimizer": dcp_state.get_optimizer_state_dict(model, opt, options=options)}
        dcp.load(own, checkpoint_id=folder)
        dcp_state.set_optimizer_state_dict(model, opt, own["optimizer"], options=options)
        return model, opt

    model, opt = loaded(saved["params"], saved[layout], tmp_path / "released")
    assert_goes_on(stepped(model, opt, saved["grads"]), saved)
    resumed = loaded(
        model.state_dict(), dcp_state.get_optimizer_state_dict(model, opt, options=options), tmp_path / "b"
    )
    assert_same_bits(stepped(*resumed, saved["grads"]), stepped(model, opt, saved["grads"]))


@pytest.mark.parametrize("way", ["plain", "fused", "optimizer"])
def test_pure_state_of_a_pickled_transform_goes_on(name, way):
    saved = fixture(name)
    tx, params = pickle.loads(saved["pickled"]), saved["params"]
    if way == "optimizer":
        model, opt = model_and_optimizer(name, params)
        opt.load_pure_state(saved["pure_state"])
        assert_goes_on(stepped(model, opt, saved["grads"]), saved)
    else:
        updates, _ = (gx.fuse(tx) if way == "fused" else tx)(saved["pure_state"], saved["grads"], params)
        assert_goes_on(gx.apply_updates(params, updates), saved)
