"""In each trainer, a job that torch's AdamW began goes on under ours, and back."""

import lightning
import pytest
import torch
import yaml
from accelerate import Accelerator
from lightning.pytorch.cli import LightningCLI
from transformers import Trainer

import gradrail
from tests.integrations.test_transformers import Logs, make
from tests.interop.test_optimizer import BATCHES
from tests.support import assert_close, mlp

pytestmark = pytest.mark.filterwarnings(
    "ignore:::transformers",
    "ignore:::accelerate",
    "ignore:::lightning",
    "ignore:::jsonargparse",
    "ignore:.*(LeafSpec|does not have many workers|Checkpoint directory|LightningCLI's args)",
)

KEYWORDS = {"max_grad_norm": 0.2, "skip_nonfinite": True}


def assert_handed_on(leg):
    """`leg(turn, is_ours, run)` goes on from the run's last leg, and returns the parameters.

    The trainer is to clip where our class does not.
    """
    for turn, is_ours in enumerate([False, True, False]):
        found, expected = leg(turn, is_ours, "switching"), leg(turn, False, "staying")
        assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_the_trainer_of_transformers(tmp_path):
    def leg(turn, is_ours, run):
        kind = gradrail.optim.AdamW if is_ours else torch.optim.AdamW
        options = {"lr": 0.05, "eps": 1e-4, **(KEYWORDS if is_ours else {})}
        trainer = make(
            lambda *x, **y: Trainer(*x, **y, optimizer_cls_and_kwargs=(kind, options)),
            tmp_path / run,
            max_steps=6,
            save_strategy="steps",
            save_steps=2,
            weight_decay=0.1,
            max_grad_norm=0 if is_ours else 0.2,
            callbacks=[StopAt(2 * turn + 2)],
        )
        checkpoint = str(tmp_path / run / f"checkpoint-{2 * turn}") if turn else None
        trainer.train(resume_from_checkpoint=checkpoint)
        assert type(trainer.optimizer.optimizer) is kind
        return list(trainer.model.parameters())

    assert_handed_on(leg)


class StopAt(Logs):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


def as_a_class(matrices, others):
    groups = [{"params": matrices}, {"params": others, "use_muon": False, "lr": 1e-3}]
    return gradrail.optim.Muon(groups, 0.02, **KEYWORDS)


def as_groups(matrices, others):
    groups = [
        {"params": matrices, "optimizer": gradrail.muon(0.02)},
        {"params": others, "optimizer": gradrail.adamw(1e-3)},
    ]
    return gradrail.Optimizer(groups, gradrail.clip_by_global_norm(0.2))


@pytest.mark.parametrize("build", [as_a_class, as_groups])
def test_with_muon_beside_adamw_it_logs_the_real_rate_and_resumes(tmp_path, build):
    def with_muon(model, *args, **kwargs):
        params = [[x for x in model.parameters() if x.dim() == axes] for axes in (2, 1)]
        return Trainer(model, *args, **kwargs, optimizers=(build(*params), None))

    logs, options = Logs(), {"lr_scheduler_type": "constant", "max_grad_norm": 0}
    first = make(with_muon, tmp_path, None, [logs], save_strategy="steps", save_steps=2, **options)
    first.train()
    assert [row["learning_rate"] for row in logs.rows] == [0.02] * 4
    second = make(with_muon, tmp_path, **options)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(*(list(x.model.parameters()) for x in (first, second)), rtol=0, atol=0)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, x, index):
        return self.net(x).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(BATCHES[:4], batch_size=None)


def test_a_config_of_lightnings_command_line(tmp_path):
    def leg(turn, is_ours, run):
        options = {"lr": 0.05, "betas": [0.8, 0.9], **(KEYWORDS if is_ours else {})}
        path = f"{'gradrail' if is_ours else 'torch'}.optim.AdamW"
        config = {
            "optimizer": {"class_path": path, "init_args": options},
            "lr_scheduler": {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}},
            "trainer": {
                "accelerator": "cpu",
                "default_root_dir": str(tmp_path / run),
                "enable_checkpointing": False,
                "enable_progress_bar": False,
                "gradient_clip_val": None if is_ours else 0.2,
                "logger": False,
                "max_epochs": turn + 1,
            },
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        arguments = ["--config", str(tmp_path / "config.yaml")]
        cli = LightningCLI(
            Module,
            save_config_callback=None,
            args=arguments,
            run=False,
            seed_everything_default=False,
        )
        checkpoint = tmp_path / f"{run}.ckpt"
        cli.trainer.fit(cli.model, ckpt_path=checkpoint if turn else None)
        cli.trainer.save_checkpoint(checkpoint)
        assert isinstance(cli.trainer.optimizers[0], gradrail.Optimizer) == is_ours
        assert f"class_path: {path}\n" in cli.parser.dump(cli.config) or not is_ours
        return list(cli.model.parameters())

    assert_handed_on(leg)


def test_accelerate(tmp_path):
    def leg(turn, is_ours, run):
        accelerator, model = Accelerator(cpu=True), mlp()
        kind, options = (gradrail.optim.AdamW, KEYWORDS) if is_ours else (torch.optim.AdamW, {})
        optimizer = kind(model.parameters(), 0.05, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if turn:
            accelerator.load_state(tmp_path / run)
        for x in BATCHES[4 * turn : 4 * turn + 4]:
            optimizer.zero_grad()
            accelerator.backward(model(x).square().mean())
            if not is_ours:
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            scheduler.step()
        accelerator.save_state(tmp_path / run)
        return list(model.parameters())

    assert_handed_on(leg)
