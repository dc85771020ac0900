import csv

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import gradrail
from gradrail.integrations.lightning import GradrailCallback
from tests.support import NAN, assert_close, assert_same, mlp

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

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
