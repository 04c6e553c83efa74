"""The record of skips, the applied rate, logging, and the picture of a run."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from tests.support.runs import Run, assert_close, saved_and_loaded

PARAMS = {"a.weight": [1.0, 1.0], "b.weight": [[1.0]], "c.bias": 1.0}


def calm(step, **changes):
    return {"a.weight": [0.3, 0.4], "b.weight": [[1 + step % 3 / 10]], "c.bias": 0.1} | changes


def spiking(compile, tx=None, **options):
    """Step 11 has a large loss, 14 a large gradient, and 17 a NaN."""
    run = Run(tx or gx.chain(gx.skip_on_spike(8, holdout=4), gx.adamw()), PARAMS, compile, **options)
    faults = {14: {"a.weight": [300.0, 400.0]}, 17: {"c.bias": math.nan}}
    for step in range(1, 21):
        run.step(calm(step, **faults.get(step, {})), loss=50.0 if step == 11 else 1 + step % 3 / 10)
    return run


def test_each_skip_has_its_step_guard_values_and_parameters(compile):
    run = spiking(compile)
    by_loss, by_norm, by_nan = run.opt.skips()
    assert [(each.step, each.guard) for each in run.opt.skips()] == [(step, "skip_on_spike") for step in (11, 14, 17)]
    assert (run.metric("skipped"), run.metric("skipped_total")) == (0, 3)
    assert by_loss.values["loss"] == 50
    assert by_loss.values["grad_norm_z_score"] < 6 < by_loss.values["loss_z_score"]
    assert by_norm.values["grad_norm"] == pytest.approx(500, rel=1e-4)
    assert next(iter(by_norm.parameters.items())) == ("a.weight", 500)
    assert list(by_nan.parameters) == ["c.bias"]
    assert "Step 17" in str(by_nan)
    assert "Non-finite gradient norms: c.bias=nan" in str(by_nan)
    assert not [name for name in run.opt.metrics if "internal" in name]


@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_record_survives_a_resume_and_the_count_goes_on(compile, way):
    run = spiking(compile)
    before = list(map(str, run.opt.skips()))
    if way == "state_dict":
        saved, run = saved_and_loaded(run.opt.state_dict()), spiking(compile).step(calm(0), loss=math.inf)
        run.opt.load_state_dict(saved)
    else:
        run = pickle.loads(pickle.dumps(run)) if way == "pickle" else copy.deepcopy(run)
    assert (list(map(str, run.opt.skips())), run.metric("skipped_total")) == (before, 3)
    run.step(calm(0), loss=1.0).step(calm(0), loss=math.nan)
    assert ([each.step for each in run.opt.skips()], run.metric("skipped_total")) == ([11, 14, 17, 22], 4)


def test_latest_hundred_are_kept_through_a_change_of_parameters_at_a_large_step(compile):
    run = Run(gx.chain(gx.skip_nonfinite(), gx.sgd(0.1)), {"a": 1.0, "b": 1.0}, compile)
    run.params["b"].requires_grad_(False)
    run.step({"a": 1.0}).opt._record.counts["steps"].fill_(start := 2**31 + 1)
    for step in range(1, 331):
        run.params["b"].requires_grad_(step > 290)
        run.step({"a": math.inf if step % 3 else 1.0})
    assert [each.step - start for each in run.opt.skips()] == [step for step in range(1, 331) if step % 3][-100:]
    assert run.metric("skipped_total") == 220


def test_guards_of_branches_and_of_users_are_told_apart(compile):
    @gx.once(gate="skip")
    def cool(state, *, heat, limit):
        return gx.Output(open=heat < limit)

    guarded = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1))
    tx = gx.chain(gx.record("grad"), gx.stage("cool", cool, limit=3.0), gx.partition({"a.*": guarded}, default=guarded))
    run = Run(tx, PARAMS, compile).step(calm(0), heat=5.0).step(calm(0, **{"c.bias": math.inf}), heat=1.0)
    mine, clips = run.opt.skips()
    assert (mine.guard, mine.values, next(iter(mine.parameters))) == ("cool", {"heat": 5}, "b.weight")
    assert (clips.guard, clips.parameters) == ("default/clip_by_global_norm", {"c.bias": math.inf})


def test_an_overflow_under_a_scaler_and_a_skip_inside_backward_are_recorded(compile):
    tx = gx.chain(gx.record("grad"), gx.skip_on_spike(watch=["loss"]), gx.adamw())
    scaler = torch.amp.GradScaler("cpu")
    run = Run(tx, [1.0], compile)
    scaler.scale((run.params["p"] * 1e38).sum()).backward()
    scaler.step(run.opt, loss=1.0)
    assert [(each.guard, each.values) for each in run.opt.skips()] == [("unscale", {"found_inf": 1})]
    del scaler
    run = Run(tx, [1.0], compile, in_backward=True)
    for loss in (1.0, math.nan, 1.0):
        run.opt.observe(loss=loss)
        (3 * run.params["p"]).sum().backward()
        run.opt.step()
    assert [(each.step, each.parameters) for each in run.opt.skips()] == [(2, {"p": 3})]
    assert_close((run.metric("skipped_total"), run.metric("lr")), (1.0, 1e-3))


def test_record_reads_nothing_on_the_host_and_takes_no_pass():
    run, seen = spiking(True), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    with Watcher():
        run.opt.step(loss=99.0)
    assert "index_copy_.default" in seen
    assert "_local_scalar_dense.default" not in seen
    assert "8.00 words" in Run(gx.chain(gx.skip_nonfinite(), gx.adamw()), torch.ones(10**5)).opt.explain()


def test_pure_state_counts_skips_and_an_older_one_gains_the_count():
    tx, params = gx.chain(gx.skip_nonfinite(), gx.sgd(0.25)), torch.ones(1)
    state = tx.init(params) | {"chain": {"metrics": {"skipped": torch.tensor(0.0)}}}
    for grad in (math.nan, math.inf, 1.0):
        _, state = tx(state, params * grad, params)
    assert gx.metrics(state) == {"skipped": 0, "skipped_total": 2, "lr": 0.25}


def test_a_users_metric_keeps_a_name_that_the_chain_would_use(compile):
    report = gx.once(metrics=["lr"])(lambda state, *, level: gx.Output(values={"lr": level}))
    assert Run(gx.chain(gx.stage("mine", report, level=7.0), gx.sgd(0.1)), 1.0, compile).step(1.0).metric("lr") == 7


RATES = {
    "constant": (gx.sgd(0.1), 0.1),
    "scheduled": (gx.sgd(gx.schedules.linear(0.1, 0.5, 4)), 0.1),
    "relative": (gx.scale_by_relative_step(), 0.01),
    "schedule_free": (gx.schedule_free(0.2, warmup_steps=2), 0.1),
    "users": (gx.per_tensor("mine", lambda state, grad, param, *, lr: (-lr * grad, state), lr=0.1), 0.1),
}


@pytest.mark.parametrize("name", RATES)
def test_lr_multiplier_scales_a_branchs_rate_and_the_metric_shows_it(compile, name):
    tx, rate = RATES[name]
    params = {name: torch.zeros((), requires_grad=True) for name in ("a.0", "a.1", "b")}
    items = list(params.items())
    groups = [{"params": items[:1]}, {"params": items[1:], "lr_multiplier": 0.5, "lr_scale": 9}]
    opt = gx.Optimizer(groups, gx.partition({"a.*": tx}, default=gx.sgd(4.0)), compile=compile)
    sum(params.values()).backward()
    opt.step()
    assert_close(torch.stack(list(params.values())).detach(), [-rate, -rate / 2, -2])
    rates = {key: value for key, value in opt.metrics.as_floats().items() if key.startswith("lr")}
    assert_close(rates, {"lr/a.*": rate, "lr/a.*/group1": rate / 2, "lr/default": 2.0, "lr/default/group2": 2.0})
    assert opt.metrics["lr/a.*"].item() == rates["lr/a.*"]


@pytest.mark.parametrize(
    ("tx", "value", "message"), [(gx.clip(1.0), 0.5, "none of its stages"), (gx.adamw(), -1, "lr_multiplier must be")]
)
def test_lr_multiplier_that_cannot_work_is_refused(tx, value, message):
    with pytest.raises(ValueError, match=message):
        gx.Optimizer([{"params": [torch.ones(1)], "lr_multiplier": value}], tx)


@pytest.mark.exhaustive
def test_log_metrics_writes_to_tensorboard_or_a_function_and_tells_each_skip_once(tmp_path, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    opt, calls = spiking(False).opt, []
    with SummaryWriter(tmp_path) as writer:
        opt.log_metrics(writer)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("optim/skipped_total")] == [(20, 3)]
    assert [each.step for each in events.Tensors("skips/text_summary")] == [11, 14, 17]
    opt.log_metrics(calls.append)
    opt.log_metrics(lambda values, step: calls.append(step), 7)
    assert (calls[0]["optim/skipped_total"], calls[1]) == (3, 7)
    assert caplog.messages == list(map(str, opt.skips()))
    with pytest.raises(TypeError, match="writer or a function"):
        opt.log_metrics("runs/")


@pytest.mark.exhaustive
def test_plot_marks_the_skips_and_lights_up_the_layer_at_fault():
    run, history = Run(gx.chain(gx.record("grad"), gx.skip_on_spike(8), gx.adamw()), PARAMS, False), []
    for step in range(1, 21):
        run.step(calm(step, **{"c.bias": 90.0} if step == 12 else {}), loss=1.0)
        history.append({"loss": torch.tensor(1.0, requires_grad=True), **run.opt.metrics})
    figure = gx.plot_run(history)
    loss, norms = figure.axes[:2]
    assert [segment[0][0] for segment in loss.collections[0].get_segments()] == [12]
    assert [label.get_text() for label in norms.get_yticklabels()] == ["a", "b", "c"]
    assert divmod(int(norms.collections[0].get_array().argmax()), 20) == (2, 11)
    figure.savefig(io.BytesIO())
    logs = [{"step": at, **{f"optim/{key}": each for key, each in history[at - 1].items()}} for at in (5, 10, 15)]
    for skips, marked in (((), 15), (run.opt.skips(), 12)):
        assert [each[0][0] for each in gx.plot_run(logs, skips).axes[0].collections[0].get_segments()] == [marked]
    with pytest.raises(ValueError, match="record"):
        gx.plot_run([{"accuracy": 1.0}])


@pytest.mark.exhaustive
def test_plot_run_reads_a_loggers_rows_with_gaps():
    figure = gx.plot_run([{"train/loss": 2.0}, {"train/loss": None}, {"train/loss": 1.0}])
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2], [3, 1]]
