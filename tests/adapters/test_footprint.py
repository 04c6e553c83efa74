"""The optimizer takes no more memory than torch's, and keeps nothing that its user has let go of."""

import gc
import weakref

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

import gradtx as gx
import gradtx_adapters.accelerate
import gradtx_adapters.transformers
from benchmarks.shapes import lora, resnet50
from tests.support.live_bytes import LiveBytes
from tests.support.runs import Run, assert_same_bits, full_stack, optimizers, random_tree, saved_and_loaded

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Model(nn.Sequential):
    BYTES = 4 * 16 * 256 * 256

    def __init__(self):
        super().__init__(*(nn.Linear(256, 256, bias=False) for _ in range(16)))

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def storages(tree):
    leaves = torch.utils._pytree.tree_leaves(tree)
    return [weakref.ref(leaf.untyped_storage()) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def alive(references):
    assert references
    return sum(each() is not None for each in references)


def ours(params):
    return gx.Optimizer(params, full_stack())


def test_prepare_allocates_nothing_and_training_no_more_than_torchs_adamw():
    def peaks(make):
        accelerator, model = accelerate.Accelerator(cpu=True), Model()
        with LiveBytes() as live:
            model, opt = accelerator.prepare(model, make(model.parameters()))
            if make is ours:
                gradtx_adapters.accelerate.attach(accelerator, model, opt)
            prepared = live.peak
            for _ in range(2):
                opt.zero_grad()
                accelerator.backward(model(torch.ones(256))["loss"])
                opt.step()
        return prepared, live.peak

    peaks(ours)  # Probing new kernels takes a few megabytes, whatever the model's size.
    (prepared, peak), (torch_prepared, torch_peak) = peaks(ours), peaks(torch.optim.AdamW)
    assert prepared == torch_prepared == 0
    assert 3 * Model.BYTES < peak <= torch_peak


def test_trainer_allocates_nothing_before_training_and_no_more_than_torchs_adamw(tmp_path):
    def peaks(optimizer):
        found, live = [], LiveBytes()

        class AtTheStart(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                found.append(live.peak)

        options = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "max_grad_norm": 0, "save_steps": 2}
        args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=1, max_steps=3, **options)
        data = [{"x": torch.ones(256)}] * 4
        trainer = transformers.Trainer(
            Model(), args, train_dataset=data, optimizer_cls_and_kwargs=optimizer, callbacks=[AtTheStart()]
        )
        if optimizer[0] is gx.Optimizer:
            gradtx_adapters.transformers.attach(trainer)
        with live:
            trainer.train()
        return found[0], live.peak

    peaks((gx.Optimizer, {"tx": full_stack()}))  # As above.
    (start, peak), (_, torch_peak) = peaks((gx.Optimizer, {"tx": full_stack()})), peaks((torch.optim.AdamW, {}))
    assert start < 1000
    assert 3 * Model.BYTES < peak <= torch_peak


def test_an_embedding_may_grow_after_prepare(compile):
    model = nn.Embedding(16, 4)
    model, opt = accelerate.Accelerator(cpu=True).prepare(
        model, gx.Optimizer(model.parameters(), gx.adamw(0.1), compile=compile)
    )
    model.weight.data = torch.zeros(18, 4)
    model(torch.tensor([17])).sum().backward()
    opt.step()
    assert model.weight[:, 0].tolist() == pytest.approx([0] * 17 + [-0.1])


@pytest.mark.parametrize("kind", ["lazy", "meta"])
def test_a_model_may_get_its_memory_after_prepare(compile, kind):
    model = nn.LazyLinear(2) if kind == "lazy" else nn.Linear(3, 2, device="meta")
    opt = accelerate.Accelerator(cpu=True).prepare(gx.Optimizer(model.parameters(), gx.adamw(0.1), compile=compile))
    if kind == "meta":
        opt.param_groups[0]["params"] = list(model.to_empty(device="cpu").parameters())
        model.reset_parameters()
    model(torch.ones(3)).sum().backward()
    before = model.weight.detach().clone()
    opt.step()
    torch.testing.assert_close(model.weight, before * 0.999 - 0.1)


def test_prepare_takes_a_wrapper_that_loads_the_groups_itself():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__([{"params": group["params"]} for group in inner.param_groups], {})
            self.state_dict = inner.state_dict

    inner = ours(Model().parameters())
    with LiveBytes() as live:
        wrapper = accelerate.Accelerator(cpu=True).prepare(Wrapper(inner))
    assert (wrapper.param_groups[0]["lr"], live.peak) == (0.01, 0)


def test_prepare_keeps_state_that_was_loaded_before_it():
    run = Run(full_stack(), random_tree(0)).train(range(2))
    before = run.snapshot()
    accelerate.Accelerator(cpu=True).prepare(run.opt)
    assert_same_bits(run.snapshot(), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_state_dict_from_before_the_first_step(tmp_path):
    saved, fresh = Run(full_stack(), random_tree(0)).train(range(2)), Run(full_stack(), random_tree(0))
    dcp.save({"o": saved.opt.state_dict()}, checkpoint_id=tmp_path)
    dcp.load({"o": fresh.opt.state_dict()}, checkpoint_id=tmp_path)
    assert_same_bits(fresh.snapshot() | {"params": {}}, saved.snapshot() | {"params": {}})


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon"])
class TestNothingIsHeld:
    @pytest.fixture
    def run(self, name, compile):
        return Run(gx.chain(gx.skip_on_spike(), optimizers()[name]), random_tree(0), compile).train(range(2))

    def test_replaced_state_is_freed_at_once(self, run, name, compile):
        old = storages(list(run.opt.state.values()))
        for state in run.opt.state.values():
            for key in state:
                state[key] = state[key].clone()
        assert alive(old) == 0
        unbroken = Run(run.opt.tx, random_tree(0), compile).train(range(3))
        assert_same_bits(run.train([2]).snapshot(), unbroken.snapshot())

    def test_gradients_and_the_loss_are_freed_at_once(self, run):
        loss = torch.ones(())
        run.opt.step(loss=loss)
        old = storages([loss, *(param.grad for param in run.params.values())])
        del loss
        run.opt.zero_grad()
        assert alive(old) == 0

    def test_state_goes_with_the_optimizer(self, run):
        old = storages(run.opt.state_dict())
        del run.opt
        assert alive(old) == 0

    def test_loading_frees_the_old_state(self, run):
        old = storages(run.opt.state_dict())
        run.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
        assert alive(old) == 0


@pytest.mark.usefixtures("_no_collector")
def test_parameters_that_are_swapped_out_after_prepare_are_freed():
    opt = accelerate.Accelerator(cpu=True).prepare(ours(Model().parameters()))
    old = storages(opt.param_groups)
    opt.param_groups[0]["params"] = list(Model().parameters())
    assert alive(old) == 0


@pytest.mark.usefixtures("_no_collector")
def test_glue_lets_go_of_the_optimizer():
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    opt = accelerator.prepare(ours(model.parameters()))
    gradtx_adapters.accelerate.attach(accelerator, model, opt)
    accelerator.backward(model(torch.ones(256))["loss"])
    opt.step()
    old = storages(opt.state_dict())
    accelerator.free_memory()
    del opt
    assert alive(old) == 0
    accelerator.backward(model(torch.ones(256))["loss"])


@pytest.mark.parametrize("has_state", [False, True])
def test_loading_takes_no_second_copy_of_the_state(has_state):
    checkpoint, opt = ours(Model().parameters()).state_dict(), ours(Model().parameters())
    with LiveBytes() as live:
        if has_state:
            opt.state_dict()
        opt.load_state_dict(checkpoint)
    assert 2 * Model.BYTES < live.now <= live.peak < 2.25 * Model.BYTES


def test_loading_the_optimizers_own_tensors_takes_no_memory():
    opt = ours(Model().parameters())
    own = opt.state_dict()
    with LiveBytes() as live:
        opt.load_state_dict(own)
    assert live.peak < Model.BYTES / 100


def test_loading_leaves_an_earlier_state_dict_as_it_was(compile):
    run, other = (Run(full_stack(), random_tree(0), compile).train(range(steps)) for steps in (1, 2))
    earlier = run.opt.state_dict()
    expected = saved_and_loaded(earlier)
    run.opt.load_state_dict(other.opt.state_dict())
    assert_same_bits(run.train([3]) and earlier["state"], expected["state"])


@pytest.mark.parametrize("shapes", [resnet50(), lora(8)[:14] * 4, [(2048, 2048, 1, 1)]], ids=["resnet", "lora", "1x1"])
@pytest.mark.usefixtures("_no_collector")
def test_adafactor_takes_under_a_hundredth_of_the_parameters_beside_its_state(shapes):
    params = [torch.ones(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = gx.Optimizer(params, gx.adafactor(), compile=True)
    opt.state_dict()
    with LiveBytes() as live:
        opt.step()
        assert live.peak < 50e6  # New kernels are probed on operands of a fixed size.
        live.peak = live.now
        opt.step()
    assert 0 < live.peak < sum(param.nbytes for param in params) / 100
