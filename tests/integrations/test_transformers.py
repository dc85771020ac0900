import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import gradrail
from gradrail.integrations.transformers import GradrailTrainer
from tests.support import NAN, assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::accelerate")

TOKENS = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def make(kind, folder, tx=None, callbacks=(), whole=None, by_name=False, cls=None, **options):
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    options = {"max_steps": 4, "save_strategy": "no", "optim": "sgd", **options}
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.1,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    extra = {} if tx is None else {"tx": tx, "by_name": by_name}
    if whole:
        extra["optimizers"] = gradrail.Optimizer(model.named_parameters(), whole), None
    if cls:
        extra["optimizer_cls_and_kwargs"] = cls
    return kind(model, arguments, train_dataset=DATA, callbacks=list(callbacks), **extra)


def weights(trainer, **options):
    trainer.train(**options)
    return list(trainer.model.parameters())


class Logs(TrainerCallback):
    def __init__(self):
        self.rows = []
        self.limits = set()

    def on_log(self, args, state, control, logs, **kwargs):
        self.limits.add(args.max_grad_norm)
        self.rows += [dict(logs)] if "loss" in logs else []


def test_it_equals_the_trainers_clip_and_logs_the_same_norms(tmp_path):
    ours, theirs = Logs(), Logs()
    tx = gradrail.clip_by_global_norm(0.2)
    with pytest.raises(ValueError, match=r"max_grad_norm=0.01 would be ignored"):
        make(GradrailTrainer, tmp_path, tx, max_grad_norm=0.01)
    trainer = make(GradrailTrainer, tmp_path, tx, [ours])
    assert_close(
        weights(trainer), weights(make(Trainer, tmp_path, None, [theirs], max_grad_norm=0.2))
    )
    norms = [row["clip_by_global_norm/norm"] for row in ours.rows]
    assert norms == pytest.approx([row["grad_norm"] for row in theirs.rows], rel=1e-4)
    assert min(norms) > 0.2
    assert (ours.limits, trainer.args.max_grad_norm) == ({0}, 1)
    assert trainer.state.log_history[0]["clip_by_global_norm/norm"] == norms[0]


@pytest.mark.parametrize(("value", "skips"), [(NAN, 4), (3e38, 0)])
def test_nan_is_skipped_and_a_huge_gradient_is_clipped(tmp_path, value, skips):
    tx, logs = gradrail.skip_nonfinite(gradrail.clip_by_global_norm(1.0)), Logs()
    trainer = make(
        GradrailTrainer, tmp_path, tx, [logs], optim="adamw_torch_fused", weight_decay=0.1
    )
    before = trainer.model.lm_head.weight.clone()
    trainer.model.lm_head.weight.register_hook(lambda grad: torch.full_like(grad, value / 2))
    assert all(weight.isfinite().all() for weight in weights(trainer))
    assert logs.rows[-1]["skip_nonfinite/skipped_steps"] == skips
    assert torch.equal(trainer.model.lm_head.weight, before) == bool(skips)


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    options = {"tx": gradrail.clip_by_quantile(), "max_steps": 8}
    unbroken = weights(
        make(GradrailTrainer, tmp_path, save_strategy="steps", save_steps=4, **options)
    )
    resume = {"resume_from_checkpoint": str(tmp_path / "checkpoint-4")}
    assert_same(weights(make(GradrailTrainer, tmp_path, **options), **resume), unbroken)
    (tmp_path / "checkpoint-4/gradrail.pt").unlink()
    with pytest.warns(UserWarning, match="starts afresh"):
        afresh = weights(make(GradrailTrainer, tmp_path, **options), **resume)
    assert not torch.equal(afresh[0], unbroken[0])


@pytest.mark.parametrize("kind", [Trainer, GradrailTrainer])
def test_our_optimizer_follows_the_trainers_own_and_resumes_bit_for_bit(tmp_path, kind):
    guard, clip = gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(0.2)
    whole = gradrail.chain(guard, clip, gradrail.adamw(0.1, eps=1e-4, weight_decay=0.0))
    options, logs = {"whole": whole, "max_steps": 8, "max_grad_norm": 0}, Logs()
    unbroken = weights(
        make(kind, tmp_path, None, [logs], save_strategy="steps", save_steps=4, **options)
    )
    resume = {"resume_from_checkpoint": str(tmp_path / "checkpoint-4")}
    assert_same(weights(make(kind, tmp_path, **options), **resume), unbroken)
    peer = make(
        Trainer, tmp_path, optim="adamw_torch", adam_epsilon=1e-4, max_steps=8, max_grad_norm=0.2
    )
    assert_close(unbroken, weights(peer), rtol=1e-3, atol=1e-4)
    assert ("clip_by_global_norm/norm" in logs.rows[0]) == (kind is GradrailTrainer)


def test_with_nothing_to_run_it_refuses(tmp_path):
    with pytest.raises(TypeError, match="needs tx="):
        make(GradrailTrainer, tmp_path)


def poison(trainer):
    trainer.model.lm_head.weight.register_hook(lambda grad: grad * NAN)


def test_an_optimizer_that_replaces_the_first_is_guarded(tmp_path):
    class Replace(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
            trainer.optimizer = trainer.accelerator.prepare(optimizer)

    trainer = make(GradrailTrainer, tmp_path, gradrail.skip_nonfinite(), [Replace()])
    poison(trainer)
    assert all(weight.isfinite().all() for weight in weights(trainer))
    assert trainer.handle.metrics()["skip_nonfinite/skipped_steps"] == 4


def test_messages_use_names_and_masks_do_on_request(tmp_path):
    trainer = make(GradrailTrainer, tmp_path, gradrail.skip_nonfinite(max_consecutive=1))
    poison(trainer)
    with pytest.raises(RuntimeError, match=r"grads\['transformer.wte.weight'\]"):
        trainer.train()
    tx = gradrail.freeze(lambda path, leaf: "wte" in str(path[0])).chain(gradrail.monitor())
    trainer = make(GradrailTrainer, tmp_path, tx, by_name=True)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert torch.equal(trainer.model.lm_head.weight, before)
    assert trainer.handle.culprits()[0][0].startswith("transformer.")
    with pytest.warns(UserWarning, match=r"selects no leaf.*by_name=True"):
        make(GradrailTrainer, tmp_path, tx).train()


@pytest.mark.parametrize("name", ["lomo", "galore_adamw_layerwise"])
def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="steps during the backward pass"):
        make(GradrailTrainer, tmp_path, gradrail.skip_nonfinite(), optim=name)


@pytest.mark.parametrize("limit", [{}, {"max_grad_norm": 0.2}, {"max_grad_norm": 0}])
def test_a_class_gets_the_arguments_that_torchs_would(tmp_path, limit):
    options = {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 0.01, "weight_decay": 0.1}
    logs = Logs()
    ours = make(
        GradrailTrainer, tmp_path, None, [logs], cls=(gradrail.optim.AdamW, {}), **options, **limit
    )
    assert_close(
        weights(ours), weights(make(Trainer, tmp_path, optim="adamw_torch", **options, **limit))
    )
    assert [row["learning_rate"] for row in logs.rows] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert ("clip_by_global_norm/norm" in logs.rows[0]) == (limit.get("max_grad_norm") != 0)


def test_what_is_passed_to_a_class_stands(tmp_path):
    passed = {"lr": 0.01, "eps": 0.5, "max_grad_norm": 0.3}
    trainer = make(GradrailTrainer, tmp_path, cls=(gradrail.optim.AdEMAMix, passed), adam_beta1=0.5)
    group = trainer.create_optimizer().param_groups[0]
    assert (group["lr"], group["eps"], group["betas"]) == (0.01, 0.5, (0.5, 0.999, 0.9999))
    with pytest.raises(ValueError, match=r"max_grad_norm=0.2 would be ignored"):
        make(GradrailTrainer, tmp_path, cls=(gradrail.optim.AdamW, passed), max_grad_norm=0.2)


def test_the_logged_rate_of_schedule_free_has_its_own_warm_up(tmp_path):
    logs, cls = Logs(), (gradrail.optim.ScheduleFreeAdamW, {"warmup_steps": 2})
    make(GradrailTrainer, tmp_path, None, [logs], cls=cls, lr_scheduler_type="constant").train()
    assert [row["learning_rate"] for row in logs.rows] == pytest.approx([0.05, 0.1, 0.1, 0.1])
