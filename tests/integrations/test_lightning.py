import csv
import types

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy

import gradrail
from gradrail.integrations.lightning import GradrailCallback
from tests.forks import run_script
from tests.support import NAN, assert_close, assert_same, mlp

# pytest.warns raises the others again, as if from here.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:.*(LeafSpec|does not have many workers|Checkpoint directory)"
)

BATCHES = list(5 * torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(0)))


class Module(lightning.LightningModule):
    def __init__(self, fused=False, tx=None):
        super().__init__()
        self.net, self.fused, self.tx = mlp(), fused, tx

    def training_step(self, x, index):
        return self.net(x).float().square().mean() * 9

    def configure_optimizers(self):
        if self.tx:
            optimizer = gradrail.Optimizer(self.parameters(), self.tx)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        return torch.optim.SGD(self.parameters(), 0.1, 0.9, weight_decay=0.1, fused=self.fused)


def guarded(clip=None):
    return GradrailCallback(gradrail.skip_nonfinite(clip or gradrail.clip_by_global_norm(0.5)))


def fit(folder, batches, *callbacks, resume=None, fused=False, tx=None, **options):
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    options = {
        "max_epochs": 1,
        "log_every_n_steps": 1,
        "logger": CSVLogger(folder),
        **quiet,
        **options,
    }
    trainer, module = (
        lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options),
        Module(fused, tx),
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=resume)
    return trainer, list(module.parameters())


def test_with_accumulation_and_bad_batches_it_equals_lightnings_clip_on_the_clean_ones(tmp_path):
    dirty = [*BATCHES[:2], BATCHES[0], BATCHES[1] * NAN, *BATCHES[2:]]
    trainer, ours = fit(tmp_path, dirty, guarded(), accumulate_grad_batches=2)
    assert_close(ours, fit(tmp_path, BATCHES, accumulate_grad_batches=2, gradient_clip_val=0.5)[1])
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["skip_nonfinite/skipped"]) for row in rows] == [0, 1, 0, 0, 0]
    assert float(rows[0]["clip_by_global_norm/norm"]) > 0.5


@pytest.mark.parametrize("fused", [False, True])
def test_under_mixed_precision_it_sees_unscaled_gradients(tmp_path, fused):
    def plugin():
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))

    trainer, ours = fit(tmp_path, BATCHES, guarded(), fused=fused, plugins=plugin())
    assert_close(
        ours, fit(tmp_path, BATCHES, gradient_clip_val=0.5, plugins=plugin())[1], rtol=0, atol=1e-3
    )
    plain, _ = fit(tmp_path, BATCHES, guarded())
    norms = [t.callback_metrics["clip_by_global_norm/norm"] for t in (trainer, plain)]
    assert_close(*norms, rtol=0.05, atol=0)


class AttachedByHand(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def training_step(self, x):
        return (self.weight * x).sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        self.handle = gradrail.attach(optimizer, gradrail.skip_nonfinite())
        return optimizer


class WithAClass(AttachedByHand):
    def configure_optimizers(self):
        return gradrail.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_class_allows_lightnings_clip_under_mixed_precision(tmp_path, precision):
    scaler = torch.amp.GradScaler("cpu") if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=1.0,
        default_root_dir=tmp_path,
        plugins=MixedPrecision(precision, "cpu", scaler),
    )
    trainer.fit(module := WithAClass(), torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0]])))
    assert_close(module.weight.detach(), torch.tensor([-0.6, -0.8]))


def test_attach_by_hand_allows_lightnings_clip_under_mixed_precision(tmp_path):
    module = AttachedByHand()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=1.0,
        default_root_dir=tmp_path,
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
    )
    grads = torch.tensor([[NAN, 1.0], [3.0, 4.0]])
    trainer.fit(module, torch.utils.data.DataLoader(grads, batch_size=None))
    assert_close(module.weight, torch.tensor([-0.6, -0.8]))
    assert module.handle.metrics()["skip_nonfinite/skipped_steps"] == 1


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    def callback():
        return guarded(gradrail.clip_by_quantile())

    fit(tmp_path, BATCHES, callback())[0].save_checkpoint(tmp_path / "half.ckpt")
    _, resumed = fit(tmp_path, BATCHES, callback(), resume=tmp_path / "half.ckpt", max_epochs=2)
    assert_same(resumed, fit(tmp_path, BATCHES, callback(), max_epochs=2)[1])


def test_lightnings_own_clipping_is_refused(tmp_path):
    with pytest.raises(ValueError, match="remove its gradient_clip_val"):
        fit(tmp_path, BATCHES, guarded(), gradient_clip_val=1.0)


def test_our_optimizer_follows_lightnings_clip_and_resumes_bit_for_bit(tmp_path):
    guard, clip = gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(0.5)
    tx, dirty = (
        gradrail.chain(guard, clip, gradrail.sgd(0.1, 0.9, weight_decay=0.1)),
        [BATCHES[0] * NAN, *BATCHES],
    )
    trainer, first = fit(tmp_path, dirty, tx=tx)
    assert_close(first, fit(tmp_path, BATCHES, gradient_clip_val=0.5)[1])
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    trainer, resumed = fit(tmp_path, dirty, tx=tx, resume=tmp_path / "half.ckpt", max_epochs=2)
    assert_same(resumed, fit(tmp_path, dirty, tx=tx, max_epochs=2)[1])
    assert trainer.lightning_module.optimizers().metrics()["skip_nonfinite/skipped_steps"] == 2


class At(lightning.Callback):
    """Does something to the trainer at a hook, once two steps have been taken."""

    def __init__(self, hook, action):
        def once(trainer, *_):
            if trainer.global_step == 2 and action not in self.done:
                self.done.append(action)
                action(trainer)

        self.done = []
        setattr(self, hook, once)


def new_optimizer(trainer):
    trainer.strategy.setup_optimizers(trainer)


def test_an_optimizer_built_in_mid_run_is_guarded_and_keeps_the_statistics(tmp_path):
    callback, dirty = guarded(), [BATCHES[0] * NAN, *BATCHES[:4], BATCHES[0] * NAN, *BATCHES[4:]]
    _, weights = fit(tmp_path, dirty, callback, At("on_train_batch_end", new_optimizer))
    assert all(weight.isfinite().all() for weight in weights)
    assert callback.handles[0].metrics()["skip_nonfinite/skipped_steps"] == 2
    with pytest.raises(RuntimeError, match="too late to be guarded"):
        fit(tmp_path, dirty, guarded(), At("on_train_batch_start", new_optimizer))


def test_a_state_loaded_in_mid_run_counts_from_the_next_batch(tmp_path):
    first, second = guarded(), guarded()
    fit(tmp_path, [x * NAN for x in BATCHES], first)
    load = At("on_train_batch_end", lambda trainer: second.load_state_dict(first.state_dict()))
    fit(tmp_path, [*BATCHES, BATCHES[0] * NAN], second, load)
    assert second.handles[0].metrics()["skip_nonfinite/skipped_steps"] == len(BATCHES) + 1


def test_a_checkpoint_without_our_state_warns(tmp_path):
    fit(tmp_path, BATCHES)[0].save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.warns(UserWarning, match="no state for gradrail"):
        fit(tmp_path, BATCHES, guarded(), resume=tmp_path / "plain.ckpt", max_epochs=2)


@pytest.mark.parametrize("scaled", [False, True])
def test_nan_for_ever_raises_with_the_parameters_names(tmp_path, scaled):
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] * scaled
    callback = GradrailCallback(gradrail.skip_nonfinite(max_consecutive=2))
    with pytest.raises(RuntimeError, match=r"max_consecutive=2.*grads\['net.0.weight'\]"):
        fit(tmp_path, [x * NAN for x in BATCHES[:3]], callback, plugins=plugins)


def test_an_error_at_init_names_the_parameter(tmp_path):
    with pytest.raises(ValueError, match=r"params\['net.0.bias'\] has shape"):
        fit(tmp_path, BATCHES, GradrailCallback(gradrail.scale_by_muon()))


def test_masks_see_names_on_request_and_otherwise_positions(tmp_path):
    by_name = gradrail.freeze(lambda path, leaf: "net.0" in str(path[0]))
    for callback in (
        GradrailCallback(by_name, by_name=True),
        GradrailCallback(gradrail.freeze([True, True, False, False])),
    ):
        weights = fit(tmp_path, BATCHES[:1], callback)[1]
        assert list(map(torch.equal, weights, mlp().parameters())) == [True, True, False, False]
    with pytest.warns(UserWarning, match=r"selects no leaf.*by_name=True"):
        fit(tmp_path, BATCHES[:1], GradrailCallback(by_name))


def test_deepspeed_is_refused():
    # Its constructor only checks that DeepSpeed is installed, and stores its arguments.
    trainer = types.SimpleNamespace(strategy=DeepSpeedStrategy.__new__(DeepSpeedStrategy))
    with pytest.raises(ValueError, match="DeepSpeed keeps gradients to itself"):
        guarded().setup(trainer, Module(), "fit")


@pytest.mark.parametrize("hidden", ["lightning", "nothing"])
def test_it_works_with_pytorch_lightning(tmp_path, hidden):
    program = f"""
import sys
sys.modules[{hidden!r}] = None
import gradrail, pytorch_lightning as pl, torch
from gradrail.integrations.lightning import GradrailCallback

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, x):
        return self.w * x
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

module, tx = Module(), gradrail.skip_nonfinite(gradrail.clip_by_value(1.0))
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[GradrailCallback(tx)])
trainer.fit(module, torch.utils.data.DataLoader([5.0, torch.nan]))
print(module.w.item())
"""
    (tmp_path / "program.py").write_text(program)
    assert run_script(tmp_path / "program.py").endswith("-1.0\n")


def test_without_a_tx_it_logs_the_metrics_and_the_rates_of_a_class(tmp_path, monkeypatch):
    def configure_optimizers(self):
        first, *rest = self.parameters()
        groups = [{"params": [first]}, {"params": rest, "lr": 0.25}]
        optimizer = gradrail.optim.SGD(groups, 0.5, skip_nonfinite=True)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with pytest.raises(TypeError, match="needs a tx, unless the optimizer is one of gradrail's"):
        fit(tmp_path, BATCHES[:1], GradrailCallback())
    monkeypatch.setattr(Module, "configure_optimizers", configure_optimizers)
    batches = [BATCHES[0], BATCHES[1] * NAN]
    trainer, _ = fit(tmp_path, batches, GradrailCallback(), gradient_clip_val=1.0)
    keys = "learning_rate", "learning_rate/group_1", "skip_nonfinite/skipped_steps"
    assert [trainer.callback_metrics[key] for key in keys] == [0.25, 0.125, 1]
