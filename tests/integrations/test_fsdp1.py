"""FSDP1 on two gloo processes, each of which runs this file."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import gradrail
from tests.interop.test_attach import BATCHES, fit, fit_with_torchs_clip, guarded
from tests.processes import assert_passed_on_ranks, serve
from tests.support import NAN, assert_close, assert_same, copy, mlp


def sharded(model, original=True, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=original, **options
    )


def whole(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return copy(list(model.parameters()))


def sgd(params):
    return torch.optim.SGD(params, 0.02)


def expected():
    return fit_with_torchs_clip(sgd, BATCHES)[0]


def poison_one_rank(model):
    for param in model.parameters() if dist.get_rank() == 1 else ():
        if param.grad is not None:
            param.grad.fill_(NAN)


def trained(model, optimizer):
    fit(model, optimizer, BATCHES[:1], before_step=lambda: poison_one_rank(model))
    fit(model, optimizer, BATCHES)
    return whole(model)


def the_ranks_agree_given_the_model_or_a_group():
    explicit = gradrail.skip_nonfinite(
        gradrail.clip_by_global_norm(1.0, process_group=dist.group.WORLD)
    )
    for original in (True, False):
        for tx, has_model in [(gradrail.monitor().chain(guarded()), True), (explicit, False)]:
            model = sharded(mlp(), original)
            optimizer = sgd(model.parameters())
            gradrail.attach(optimizer, tx, model=model if has_model else None)
            assert_close(trained(model, optimizer), expected())
        model = sharded(mlp(), original)
        optimizer = gradrail.Optimizer(model.parameters(), explicit.chain(gradrail.sgd(0.02)))
        assert_close(trained(model, optimizer), expected())


def without_either_it_refuses():
    for original in (True, False):
        model = sharded(mlp(), original)
        before, attached = whole(model), sgd(model.parameters())
        gradrail.attach(attached, guarded())
        ours = gradrail.Optimizer(model.parameters(), guarded().chain(gradrail.sgd(0.1)))
        for optimizer in (attached, ours):
            with pytest.raises(RuntimeError, match="each rank would clip and skip alone"):
                fit(model, optimizer, BATCHES[:1])
        with pytest.raises(RuntimeError, match="each rank would clip alone"):
            gradrail.clip_grad_norm_(model.parameters(), 1.0)
        assert_same(whole(model), before)


def rules_that_need_whole_leaves_refuse():
    names = ["clip_by_leaf_ema", "clip_by_param_norm"]
    rules = [getattr(gradrail, name)() for name in names]
    rules += [gradrail.clip_by_leaf_norm(1.0), gradrail.clip_by_leaf_rms(1.0)]
    for original in (True, False):
        for tx in [*rules, gradrail.clip_per_example(1.0, reduce=None)]:
            model = sharded(mlp(), original)
            optimizer = sgd(model.parameters())
            gradrail.attach(optimizer, gradrail.clip_by_value(1e-9).chain(tx), model=model)
            with pytest.raises(RuntimeError, match="needs whole leaves"):
                fit(model, optimizer, BATCHES[:1])
            grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
            assert torch.cat(grads).abs().max() > 1e-3
    model = sharded(mlp())
    with pytest.raises(RuntimeError, match="needs whole leaves"):
        fit(model, gradrail.optim.AdamW(model.parameters(), moments="8bit"), BATCHES[:1])


def elementwise_rules_and_unsharded_models_need_no_group():
    model, plain = sharded(mlp()), mlp()
    for each in (model, plain):
        optimizer = sgd(each.parameters())
        gradrail.attach(optimizer, gradrail.zero_nonfinite().chain(gradrail.clip_by_value(0.1)))
        fit(each, optimizer, BATCHES)
    assert_close(whole(model), list(plain.parameters()))
    for original in (True, False):
        model = sharded(mlp(), original, sharding_strategy=ShardingStrategy.NO_SHARD)
        optimizer = sgd(model.parameters())
        gradrail.attach(optimizer, guarded())
        fit(model, optimizer, BATCHES)
        assert_close(whole(model), expected())


def in_lightning_the_ranks_agree_with_no_argument():
    """Lightning's own FSDP strategy needs a GPU, so the module shards its network itself."""
    import lightning

    from gradrail.integrations.lightning import GradrailCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = sharded(mlp())

        def training_step(self, x):
            return self.net(x).square().sum()

        def on_after_backward(self):
            if self.global_step == 0:
                poison_one_rank(self)

        def configure_optimizers(self):
            return sgd(self.parameters())

    def run(tx):
        module, callback = Module(), GradrailCallback(tx)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[callback], barebones=True
        )
        trainer.fit(module, torch.utils.data.DataLoader([BATCHES[0], *BATCHES], batch_size=None))
        return whole(module.net), callback

    assert_close(run(guarded())[0], expected())
    with pytest.raises(RuntimeError, match="the trainer saves it from one rank"):
        run(guarded().chain(gradrail.accumulate(guarded(), 2)))[1].state_dict()


def in_transformers_the_ranks_agree_with_no_argument():
    """The same holds for the Trainer's."""
    from transformers import TrainerCallback, TrainingArguments

    from gradrail.integrations.transformers import GradrailTrainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = sharded(mlp())

        def forward(self, x):
            return {"loss": self.net(x).square().sum()}

    class Poison(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 0:
                poison_one_rank(model)

    model = Model()
    options = {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        sys.argv[1],
        max_steps=4,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=[],
        **options,
    )
    GradrailTrainer(
        model,
        arguments,
        train_dataset=[{"x": BATCHES[0]}] * 4,
        optimizers=(sgd(model.parameters()), None),
        callbacks=[Poison()],
        tx=guarded(),
    ).train()
    assert_close(whole(model.net), fit_with_torchs_clip(sgd, BATCHES[:1] * 3)[0])


CHECKS = {
    check.__name__: check
    for check in [
        the_ranks_agree_given_the_model_or_a_group,
        without_either_it_refuses,
        rules_that_need_whole_leaves_refuse,
        elementwise_rules_and_unsharded_models_need_no_group,
        in_lightning_the_ranks_agree_with_no_argument,
        in_transformers_the_ranks_agree_with_no_argument,
    ]
}


def test_on_two_ranks(tmp_path):
    assert_passed_on_ranks(__name__, CHECKS, 2, tmp_path)


if __name__ == "__main__":
    serve(CHECKS, 2)
