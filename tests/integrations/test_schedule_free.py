"""Schedule-free AdamW beside its authors' package, and in the Hugging Face Trainer."""

import os
import signal
import subprocess
import sys

import pytest
import schedulefree
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from gradrail.optim import ScheduleFreeAdamW
from tests.optim.twins import parameters
from tests.support import ROOT, assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::accelerate")


def test_it_follows_the_authors_package_through_a_warm_up_and_a_changing_rate():
    def run(kind):
        params = parameters()
        options = {"betas": (0.8, 0.9), "weight_decay": 0.1, "weight_lr_power": 1.5}
        optimizer = kind(params, lr=0.1, warmup_steps=5, **options)
        optimizer.train()
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 0.1 + 0.02 * (step % 7)
            for param in params:
                param.grad = (param.detach() * 3 + step).sin()
            optimizer.step()
        trained = [param.detach().clone() for param in params]
        optimizer.eval()
        return trained, params

    assert_close(run(ScheduleFreeAdamW), run(schedulefree.AdamWScheduleFree))


class Model(torch.nn.Module):
    """Its loss is its first weight, whose gradient is always 1. The others follow the data."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(1))
        self.others = torch.nn.Parameter(torch.zeros(99, dtype=torch.bfloat16))

    def forward(self, labels):
        error = (self.others - labels).float().square().mean()
        return {"loss": self.first.sum() + (error - error.detach())}


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 11:
            os.kill(os.getpid(), signal.SIGKILL)


def trainer_in(folder, callbacks=()):
    """It saves at step 9 just after evaluating, and at step 6 without."""
    data = [{"labels": row} for row in torch.arange(4 * 99.0).sin().view(4, 99)]
    arguments = TrainingArguments(
        str(folder),
        max_steps=18,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="steps",
        eval_steps=9,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    return Trainer(
        Model(),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        callbacks=list(callbacks),
        optimizer_cls_and_kwargs=(ScheduleFreeAdamW, {"lr": 1.0}),
    )


def test_the_trainer_evaluates_the_average_and_resumes_a_killed_run(tmp_path):
    unbroken = trainer_in(tmp_path / "unbroken")
    unbroken.train()
    losses = [row["eval_loss"] for row in unbroken.state.log_history if "eval_loss" in row]
    assert losses == pytest.approx([-5.0, -9.5])  # the means of -1 to -9, and of -1 to -18

    killed = subprocess.run([sys.executable, "-m", __name__, str(tmp_path)], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    for checkpoint in (True, str(tmp_path / "checkpoint-6")):
        resumed = trainer_in(tmp_path)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert_same(*(list(run.model.parameters()) for run in (resumed, unbroken)))


if __name__ == "__main__":
    trainer_in(sys.argv[1], [Kill()]).train()
