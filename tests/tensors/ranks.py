"""What each of four gloo processes checks. `test_distributed.py` starts them."""

import contextlib
import itertools
import sys

import optree
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchopt
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

import gradrail
from gradrail._targets.native.assembler import Kernel
from tests.accelerator import pretending
from tests.conformance import subjects
from tests.processes import serve
from tests.support import (
    INF,
    NAN,
    Operations,
    assert_clipped_to,
    assert_close,
    assert_rounds_to,
    assert_same,
    copy,
    mlp,
    once,
    reference_clip,
    reference_norm,
    rule_by_rule,
    run,
    train,
)

WORLD = 4
NORM = "clip_by_global_norm/norm"
CHECKS = {}
MESHES = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def guarded(p=2.0, **options):
    return gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0, p, **options)
    )


def whole(tree):
    return optree.tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)


def placed(tree):
    return optree.tree_map(lambda x: repr(getattr(x, "placements", None)), tree)


def layouts():
    line, grid = MESHES["line"], MESHES["grid"]
    return {
        "sharded": [(line, [Shard(0)])] * 3,
        "replicated": [(line, [Replicate()])] * 3,
        "grid": [
            (grid, [Shard(0), Shard(1)]),
            (grid, [Replicate(), Shard(0)]),
            (grid, [Shard(0), Shard(0)]),
        ],
        "submeshes": [(grid["dp"], [Shard(1)]), None, (grid["tp"], [Shard(0)])],
        "mixed": [(grid, [Shard(1), Replicate()]), None, (line, [Shard(0)])],
    }


def spread(flat, layout):
    pairs = zip(flat, layout, strict=True)
    return [
        x.clone() if where is None else distribute_tensor(x.clone(), *where, src_data_rank=None)
        for x, where in pairs
    ]


def gradients(dtype=torch.float32, scale=3.0):
    """Uneven shards, and some empty ones."""
    return [(torch.randn(shape) * scale).to(dtype) for shape in [(5, 3), (2,), (7, 2)]]


def poison_one_rank(leaf):
    if dist.get_rank() == 1:
        (leaf.to_local() if isinstance(leaf, DTensor) else leaf).view(-1)[0] = NAN


@check
def norm_and_result_equal_the_single_process_ones():
    cases = [
        (torch.float32, 3),
        (torch.float16, 1e4),
        (torch.bfloat16, 1e37),
        (torch.float64, 1e300),
    ]
    for layout in layouts().values():
        for p in (1.0, 2.0, INF):
            for index, (dtype, scale) in enumerate(cases):
                full = [(x * scale).to(dtype) for x in gradients(torch.float64, 1)]
                grads, inplace = spread(full, layout), index % 2 == 0
                result, metrics = once(guarded(p), grads, inplace)
                assert placed(result) == placed(grads)
                assert all((new is old) == inplace for new, old in zip(result, grads, strict=True))
                assert_clipped_to(
                    whole(result), reference_clip(full, 1.0, p), reference_norm(full, p)
                )
                assert_rounds_to(
                    metrics[NORM], torch.tensor(reference_norm(full, p), dtype=torch.float64)
                )


@check
def a_nan_on_one_rank_skips_on_all():
    for layout in layouts().values():
        for p in (2.0, INF):
            for index in range(3):
                grads = spread([torch.ones(8, 4)] * 3, layout)
                poison_one_rank(grads[index])
                result, metrics = once(guarded(p), grads)
                assert metrics["skip_nonfinite/skipped"]
                assert_same(whole(result), [torch.zeros(8, 4)] * 3)


@check
def guard_and_clip_cost_one_all_reduce_for_each_group():
    for name, groups in {"sharded": 1, "grid": 2, "submeshes": 2, "mixed": 3}.items():
        for repeats in (1, 10):
            for backend in ("auto", "foreach"):
                grads = spread(gradients() * repeats, layouts()[name] * repeats)
                clip = gradrail.clip_by_global_norm(1.0, backend=backend)
                with CommDebugMode() as comms:
                    once(gradrail.skip_nonfinite(clip, backend=backend), grads)
                assert comms.get_comm_counts() == {torch.ops.c10d.allreduce_: groups}
    with CommDebugMode() as comms:
        once(guarded(process_group=dist.group.WORLD), gradients() * 10)
    assert comms.get_total_counts() == 1


@check
def local_shards_use_the_native_backend():
    grads = spread(gradients(), layouts()["grid"])
    assert all(choice.startswith("native") for choice in gradrail.backend_report(grads).values())
    with Operations() as seen:
        once(guarded(), grads)
    assert not {"mul_", "_foreach_mul_", "_foreach_norm", "linalg_vector_norm"} & set(seen.names)


@check
def a_step_makes_one_collective_whichever_route_each_rank_takes():
    tx = gradrail.chain(guarded(), gradrail.adamw(0.1))
    layout, start, steps = layouts()["sharded"], gradients(), [gradients() for _ in range(3)]
    expected = copy(start)
    peer = torch.optim.AdamW(expected, 0.1)
    for grads in steps:
        for param, grad in zip(expected, reference_clip(grads, 1.0), strict=True):
            param.grad = grad.float()
        peer.step()
    routes = [contextlib.nullcontext, rule_by_rule, declining, contextlib.nullcontext]
    params = spread(start, layout)
    state = tx.init(params)
    for grads in [spread(grads, layout) for grads in steps]:
        with routes[dist.get_rank()](), CommDebugMode() as comms:
            _, state = tx.step(params, grads, state)
        assert comms.get_total_counts() == 1
    assert_close(whole(params), expected)


@contextlib.contextmanager
def declining():
    """The kernel turns the step down after the ranks have measured, as for overlapping leaves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "run", lambda *args: None)
        yield


@check
def a_sharded_parameter_with_a_history_is_not_overwritten():
    start = [x.requires_grad_() for x in spread(gradients(), layouts()["sharded"])]
    params, tx = [2 * x for x in start], gradrail.sgd(1.0)
    grads = [x.detach().clone() for x in start]
    moved, _ = tx.step(params, grads, tx.init(params))
    assert_same(whole([params, moved]), whole([[2 * x for x in start], start]))


@check
def reductions_are_those_of_the_whole_leaf():
    formulas = [
        (lambda x: x - x.mean("leaf"), lambda x, _: x - x.mean()),
        (lambda x: x * x.max("leaf"), lambda x, _: x * x.max()),
        (lambda x: x * (x * x).sum(), lambda x, all_: x * sum((y * y).sum() for y in all_)),
        (lambda x: x - x.mean(axis=-1), lambda x, _: x - x.mean(-1, keepdim=True)),
        (lambda x: x - x.max(axis=-1), lambda x, _: x - x.amax(-1, keepdim=True)),
        (lambda x: x - x.min(axis=0), lambda x, _: x - x.amin(0, keepdim=True)),
        (lambda x: x - x.sum(axis=0), lambda x, _: x - x.sum(0, keepdim=True)),
    ]

    @gradrail.factory
    def rule(formula):
        return gradrail.Rule(lambda params: {}, lambda x, state: (formula(x), {}), fuse=True)

    for layout, (ours, theirs) in itertools.product(layouts().values(), formulas):
        grads = gradients(torch.float64)
        result, _ = once(rule(ours), spread(grads, layout))
        assert_close(whole(result), [theirs(x, grads) for x in grads])


@check
def partial_leaves_are_summed_first():
    counts = []
    for op, share in (("sum", 10), ("avg", 2.5)):
        for leaves in (1, 5):
            full = [torch.randn(3, 2) for _ in range(leaves)]
            own = [x * (dist.get_rank() + 1) / share for x in full]
            grads = [DTensor.from_local(x, MESHES["line"], [Partial(op)]) for x in own]
            clamped, _ = once(gradrail.clip_by_value(0.5), grads, inplace=False)
            assert_close(whole(clamped), [x.clamp(-0.5, 0.5) for x in full])
            with CommDebugMode() as comms:
                result, _ = once(guarded(), grads)
            counts.append(comms.get_total_counts())
            assert result[0] is grads[0]
            assert_close(whole(grads), [x.float() for x in reference_clip(full, 1.0)])
    assert counts == [2] * 4


@check
def pipeline_stages_join_through_process_group():
    stages = [gradients(), [], [None], gradients(torch.float16)]
    for p in (1.0, 2.0, INF):
        own = copy(stages[dist.get_rank()])
        expected = torch.tensor(reference_norm(stages, p), dtype=torch.float32)
        assert_close(gradrail.global_norm(own, p, process_group=dist.group.WORLD), expected)
        result, metrics = once(guarded(p, process_group=dist.group.WORLD), own)
        assert_close(metrics[NORM], expected)
        assert_rounds_to(result, reference_clip(stages, 1.0, p)[dist.get_rank()])
    stages[3][0][0] = INF
    for guard in (gradrail.skip_nonfinite, gradrail.skip_outliers):
        _, metrics = once(guard(process_group=dist.group.WORLD), copy(stages[dist.get_rank()]))
        assert metrics[f"{guard.__name__}/skipped"]


@check
def sharded_stages_count_each_leaf_once():
    grid, stages = MESHES["grid"], [gradients(), gradients()]
    layout = [(grid["tp"], [Shard(0)]), None, (grid["tp"], [Replicate()])]
    for group in (grid.get_group("dp"), dist.group.WORLD):
        own = spread(stages[grid.get_local_rank("dp")], layout)
        norm = gradrail.global_norm(own, process_group=group)
        assert_close(norm, torch.tensor(reference_norm(stages)))


@check
def adaptive_rules_agree_across_stages():
    steps = [[torch.randn(3) * scale for _ in range(WORLD)] for scale in (0.1, 0.2, 0.1, 9, 0.1)]
    for name in ("clip_by_quantile", "clip_by_zscore", "clip_by_leaf_ema", "skip_outliers"):
        expected, _ = run(subjects.build(name), steps[0], steps)
        own = [step[dist.get_rank()] for step in steps]
        outputs, _ = run(subjects.build(name, process_group=dist.group.WORLD), own[0], own)
        assert_close(outputs, [step[dist.get_rank()] for step in expected])


@check
def a_rank_without_gradients_still_joins():
    full = [torch.ones(4, 2), torch.ones(4)]
    params = [x.requires_grad_() for x in spread(full, layouts()["sharded"][:2])]

    def grads():
        found = spread(full, layouts()["sharded"][:2])
        return [None, None] if dist.get_rank() == 2 else found

    assert once(guarded(), grads(), params=params)[1][NORM] == 3
    plain = torch.full((1,), 4.0)
    assert once(guarded(), [*grads(), plain], params=[*params, plain])[1][NORM] == 5
    for tx in (
        gradrail.clip_by_leaf_norm(1.0),
        gradrail.clip_by_param_norm(),
        gradrail.clip_by_value(0.5),
    ):
        _, metrics = once(tx, grads(), params=params)
        assert next(value for key, value in metrics.items() if key.endswith("/clipped"))
    for param, grad in zip(params, grads(), strict=True):
        param.grad = grad
    assert gradrail.clip_grad_norm_(params, 1.0) == 3


@check
def a_schedule_advances_if_any_rank_has_a_gradient():
    def make(**group):
        clip = gradrail.clip_by_global_norm(lambda step: 1.0 + step, **group)
        return gradrail.chain(clip, gradrail.scale(lambda step: 1.0 + step))

    def assert_took_two_steps(tx, params, large, zeros):
        lone = [[x if dist.get_rank() == 1 else None] for x in (large, zeros)]
        outputs, _ = run(tx, params, [[None], lone[0], [None], lone[1], [large]])
        assert_close(whole(outputs[-1][0]).unique(), torch.tensor([3 * 3 / 2]))

    large, zeros = torch.tensor([50.0]), torch.zeros(1)
    assert_took_two_steps(make(process_group=dist.group.WORLD), [zeros], large, zeros)
    sharded = spread([x.repeat(4) for x in (zeros, large, zeros)], layouts()["sharded"])
    assert_took_two_steps(make(), [sharded[0].requires_grad_()], *sharded[1:])


@check
def a_mesh_of_only_some_ranks():
    full = gradients()
    grads = spread(full, [(MESHES["pair"], [Shard(0)])] * 3)
    expected = reference_norm(full) if dist.get_rank() < 2 else 0.0
    assert_close(once(guarded(), grads)[1][NORM], torch.tensor(expected))


@check
def the_drop_ins_take_dtensors():
    for foreach in (None, True, False):
        full = gradients()
        params = [x.requires_grad_() for x in spread(full, layouts()["mixed"])]
        for param, grad in zip(params, spread(full, layouts()["mixed"]), strict=True):
            param.grad = grad
        assert_close(
            gradrail.clip_grad_norm_(params, 1.0, foreach=foreach),
            torch.tensor(reference_norm(full)),
        )
        gradrail.clip_grad_value_(params, 0.125, foreach=foreach)
        assert_rounds_to(
            whole([p.grad for p in params]),
            [x.clamp(-0.125, 0.125) for x in reference_clip(full, 1.0)],
        )


@check
def derivatives_cross_the_ranks():
    full, weights = gradients(torch.float64), gradients(torch.float64)

    def slopes(make, layout):
        limit = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        grads = [x.requires_grad_() for x in spread(full, layout)]
        result, _ = once(make(limit), grads, inplace=False, params=grads)
        loss = gradrail.global_norm(grads) + sum(
            (x * w).sum() for x, w in zip(whole(result), weights, strict=True)
        )
        return whole(list(torch.autograd.grad(loss, [limit, *grads])))

    makers = [gradrail.clip_by_global_norm, gradrail.clip_by_leaf_norm, gradrail.clip_by_value]
    for make in makers:
        for layout in layouts().values():
            assert_close(slopes(make, layout), slopes(make, [None] * 3))


@check
def a_sharded_state_resumes_from_its_checkpoint():
    def make():
        return guarded().chain(gradrail.accumulate(torchopt.sgd(0.1, momentum=0.9), 2))

    params, *steps = (spread(gradients(), layouts()["grid"]) for _ in range(7))
    halfway, state = train(make(), params, steps[:3], inplace=False)
    state = gradrail.load_state_dict(make().init(params), gradrail.state_dict(state))
    resumed, _ = train(make(), halfway, steps[3:], inplace=False, state=state)
    assert_same(whole(resumed), whole(train(make(), params, steps, inplace=False)[0]))


def conforms(name):
    grid, line = MESHES["grid"], MESHES["line"]
    axis = 1 if name == "clip_per_example" else 0  # its examples must be whole

    def distributed(tree):
        bias = (line, [Replicate() if axis else Shard(0)])
        layout = [(grid, [Shard(axis), Shard(1)]), bias, (line, [Shard(axis + 1)])]
        weight, bias, conv = spread([tree["weight"], tree["bias"], *tree["conv"]], layout)
        return {"weight": weight, "bias": bias, "conv": [conv]}

    ways = [("auto", True, {}), ("per_leaf", False, {"reduce": "mean"})]
    # The further ones would only repeat the others' operations.
    for backend, inplace, options in ways[:1] if name in subjects.FURTHER else ways:
        tx, grads = subjects.build(name, backend, **options), subjects.steps()[1:6]
        expected, expected_state = run(tx, subjects.tree(0), grads)
        outputs, state = run(tx, distributed(subjects.tree(0)), map(distributed, grads), inplace)
        assert_close(
            [whole(outputs), gradrail.metrics(state)], [expected, gradrail.metrics(expected_state)]
        )


for factory in subjects.FACTORIES:
    if factory not in subjects.WITHIN_OPTIMIZERS:
        CHECKS[f"{factory}_takes_dtensors"] = lambda name=factory: conforms(name)


def trains_like_one_process(parallelize, data_ranks, data_rank):
    def fit(model, select, spoil):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
        handle, norms = gradrail.attach(optimizer, guarded()), []
        batches = 5 * torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0))
        for step, x in enumerate(batches):
            optimizer.zero_grad()
            (9 * model(spoil(select(x)) if step == 1 else select(x)).square().mean()).backward()
            optimizer.step()
            norms.append(handle.metrics())
        return whole(list(model.parameters())), norms

    expected = fit(mlp(), lambda x: x, lambda x: x * NAN)
    assert expected[1][-1]["clip_by_global_norm/clipped_steps"] == 3
    spoil = lambda x: x * NAN if dist.get_rank() == 3 else x  # noqa: E731
    assert_close(fit(parallelize(mlp()), lambda x: x.chunk(data_ranks)[data_rank], spoil), expected)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@check
def ddp_trains_like_one_process():
    trains_like_one_process(torch.nn.parallel.DistributedDataParallel, WORLD, dist.get_rank())


@check
def fsdp2_trains_like_one_process():
    for mesh in (MESHES["line"], MESHES["grid"]):
        trains_like_one_process(
            lambda model, m=mesh: fully_shard(model, mesh=m), WORLD, dist.get_rank()
        )


@check
def tensor_parallel_trains_like_one_process():
    trains_like_one_process(lambda model: tensor_parallel(model, MESHES["line"]), 1, 0)


@check
def fsdp2_over_tensor_parallel_trains_like_one_process():
    grid = MESHES["grid"]
    parallelize = lambda model: fully_shard(tensor_parallel(model, grid["tp"]), mesh=grid["dp"])  # noqa: E731
    trains_like_one_process(parallelize, 2, grid.get_local_rank("dp"))


def fit_our_optimizer(model, optimizer, steps, sharded=True):
    batches = 5 * torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(0))
    for step in steps:
        x = batches[step].chunk(WORLD)[dist.get_rank()] if sharded else batches[step]
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if step == 1:  # in one bias, on one rank
            grad = model[0].bias.grad
            poison_one_rank(grad) if sharded else grad.fill_(NAN)
        optimizer.step()
    return whole(list(model.parameters())), optimizer.metrics()


def start_our_optimizer(sharded=True):
    model = mlp()
    model[0].weight.requires_grad_(False)
    model.append(torch.nn.Linear(2, 7))
    if sharded:
        fully_shard(model, mesh=MESHES["line"])
    parts = {True: gradrail.muon(0.02), False: gradrail.adamw(gradrail.linear_schedule(0.1, 0, 9))}
    clip = gradrail.clip_by_global_norm(0.01)
    tx = gradrail.chain(
        gradrail.skip_nonfinite(), clip, gradrail.partition(parts, subjects.has_two_axes)
    )
    return model, gradrail.Optimizer(model.named_parameters(), tx)


@check
def sharded_muon_beside_adamw_shares_one_norm_and_one_skip():
    expected = fit_our_optimizer(*start_our_optimizer(False), range(6), False)
    assert expected[1]["skip_nonfinite/skipped_steps"] == 1
    assert expected[1]["clip_by_global_norm/clipped_steps"] == 5
    assert_close(
        fit_our_optimizer(*start_our_optimizer(), range(6)), expected, rtol=1e-4, atol=1e-5
    )


@check
def a_rank_that_is_dealt_no_matrix_still_gets_its_shard():
    matrix = torch.randn(8, 6)
    sharded = distribute_tensor(matrix, MESHES["line"], [Shard(0)])
    tx = gradrail.scale_by_muon()
    expected, found = (tx.update([x], tx.init([x]))[0] for x in (matrix.clone(), sharded))
    assert_close(whole(found), expected, rtol=1e-4, atol=1e-5)


@check
def each_rank_orthogonalizes_its_share_of_the_matrices_in_two_collectives():
    shapes = [(6, 9), (9, 6), (3, 18), (2, 27)] * WORLD
    wholes = [torch.randn(shape) for shape in shapes]
    sharded = [distribute_tensor(x, MESHES["line"], [Shard(i % 2)]) for i, x in enumerate(wholes)]
    results, counts = [], []
    for grads in (wholes, sharded):
        tx = gradrail.scale_by_muon()
        state = tx.init(grads)
        with FlopCounterMode(display=False) as counter, Operations() as seen:
            results.append(tx.update(grads, state, inplace=False)[0])
        counts.append(torch.tensor(counter.get_total_flops()))
    collectives = [name for name in seen.names if name.startswith("all")]
    assert collectives == ["alltoall_base_"] * 2, collectives
    assert_close(whole(results[1]), results[0], rtol=1e-4, atol=1e-5)
    assert counts[1] < counts[0] / 2
    dist.all_reduce(counts[1])
    assert counts[1] == counts[0]


@check
def sharded_adafactor_has_the_whole_leaves_rows_and_columns_and_gathers_no_leaf():
    wholes = [torch.randn(shape).double() for shape in [(7, 9), (9, 6), (2, 5, 3)]]
    sharded = [distribute_tensor(x, MESHES["line"], [Shard(i)]) for i, x in enumerate(wholes)]
    ours = gradrail.optim.Adafactor(sharded, 0.1)
    theirs = torch.optim.Adafactor([x.clone() for x in wholes], 0.1)
    for optimizer in (theirs, ours):
        for step in range(3):
            for param in optimizer.param_groups[0]["params"]:
                param.grad = (param * 3 + step).sin()
            with Operations() as seen:
                optimizer.step()
    assert "alltoall_base_" not in seen.names, seen.names
    found, expected = ([x.param_groups[0]["params"], [*x.state.values()]] for x in (ours, theirs))
    assert_close(whole(found), expected)


@check
def sharded_matrix_optimizers_step_as_on_whole_leaves():
    makers = [
        lambda params: gradrail.optim.SOAP(
            params, 0.1, precondition_frequency=2, max_precond_dim=6
        ),
        lambda params: gradrail.optim.NorMuon(params, 0.1, row_blocks=2),
        lambda params: gradrail.optim.Adafactor(params, 0.1, relative_step=False, beta1=0.5),
    ]
    for make in makers:
        wholes = [torch.randn(shape).double() for shape in [(6, 9), (10, 3), (2, 5, 3), (8, 1)]]
        sharded = [
            distribute_tensor(x.clone(), MESHES["line"], [Shard(i % 3)])
            for i, x in enumerate(wholes)
        ]
        optimizers = make(wholes), make(sharded)
        for optimizer in optimizers:
            for step in range(3):
                for param in optimizer.param_groups[0]["params"]:
                    param.grad = (param * 3 + step).sin()
                optimizer.step()
        expected, found = ([x.param_groups[0]["params"], [*x.state.values()]] for x in optimizers)
        assert_close(whole(found), expected)


@check
def ranks_that_stream_and_one_that_does_not_make_the_same_collectives():
    # Several batches, of which the last has fewer leaves than there are ranks.
    wholes = [torch.randn(shape) for shape in [(6, 9), (9, 6), (5, 4)] * 3]
    sharded = [distribute_tensor(x, MESHES["line"], [Shard(0)]) for x in wholes]
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.normuon(0.1))
    assert gradrail.backend_report(sharded, tx)["fusion"].startswith("fused")
    expected = tx.step(copy(wholes), copy(wholes), tx.init(wholes))[0]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("gradrail._tensors.wholes._MOST_ENTRIES", 10)
        with rule_by_rule() if dist.get_rank() == 1 else contextlib.nullcontext():
            found = tx.step(copy(sharded), copy(sharded), tx.init(sharded))[0]
    assert_close(whole(found), expected, rtol=1e-4, atol=1e-5)


@check
def sharded_weights_to_evaluate_are_the_whole_ones():
    def evaluated(params, tx):
        optimizer = gradrail.Optimizer(params, tx)
        for step in range(3):
            for param in params:
                param.grad = (param * 3 + step).sin()
            optimizer.step()
        with optimizer.evaluating():
            return copy(whole(params))

    for tx in (gradrail.schedule_free_adamw(0.1), gradrail.lamb().chain(gradrail.average_params())):
        wholes = gradients()
        assert_close(evaluated(spread(copy(wholes), layouts()["grid"]), tx), evaluated(wholes, tx))


@check
def prodigy_finds_one_rate_for_all_stages():
    wholes = list(torch.randn(WORLD, 5).double().unbind())
    own = [wholes[dist.get_rank()].clone()]
    found = []
    for params, group in [(wholes, None), (own, dist.group.WORLD)]:
        optimizer = gradrail.optim.Prodigy(params, estim_lr0=0.01, process_group=group)
        for _ in range(6):
            for param in params:
                param.grad = param.clone()
            optimizer.step()
        found.append(optimizer.metrics()["prodigy/estim_lr"])
    assert_close([own[0], found[1]], [wholes[dist.get_rank()], found[0]])
    assert found[0] > 0.02


@check
def our_optimizer_resumes_through_distributed_checkpoint():
    for number, options in enumerate([{}, {"flatten_optimizer_state_dict": True}]):
        options, folder = StateDictOptions(**options), f"{sys.argv[1]}/checkpoint-{number}"
        unbroken, resumed = start_our_optimizer(), start_our_optimizer()
        fit_our_optimizer(*unbroken, range(3))
        saved = dict(zip("mo", get_state_dict(*unbroken, options=options), strict=True))
        dcp.save(saved, checkpoint_id=folder)
        loaded = dict(zip("mo", get_state_dict(*resumed, options=options), strict=True))
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(
            *resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
        )
        assert_same(*(fit_our_optimizer(*run, range(3, 6)) for run in (resumed, unbroken)))


@check
def our_optimizer_resumes_on_one_process_from_the_full_state():
    sharded, alone = start_our_optimizer(), start_our_optimizer(False)
    fit_our_optimizer(*sharded, range(3))
    model, optimizer = get_state_dict(*sharded, options=StateDictOptions(full_state_dict=True))
    set_state_dict(*alone, model_state_dict=model, optim_state_dict=optimizer)
    results = (
        fit_our_optimizer(*alone, range(3, 6), False),
        fit_our_optimizer(*sharded, range(3, 6)),
    )
    assert_close(*results, rtol=1e-4, atol=1e-5)


@check
def an_accelerators_route_takes_dtensors():
    with pretending():
        norm_and_result_equal_the_single_process_ones()
        for name in ("clip_by_param_norm", "clip_by_leaf_ema", "adamw", "lion"):
            conforms(name)


@check
def on_an_accelerator_fsdp2_steps_its_shards_without_a_wait():
    def ours(model):
        return gradrail.Optimizer(model.parameters(), guarded().chain(gradrail.adamw(0.1)))

    def attached(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        optimizer.metrics = gradrail.attach(optimizer, guarded()).metrics
        return optimizer

    for make, operation in [(ours, "_foreach_sqrt"), (attached, "_fused_adamw_")]:
        model, sharded = mlp(), fully_shard(mlp(), mesh=MESHES["line"])
        expected = fit_our_optimizer(model, make(model), range(4), False)
        with pretending():
            optimizer = make(sharded)
            assert_close(
                fit_our_optimizer(sharded, optimizer, range(4)), expected, rtol=1e-4, atol=1e-5
            )
            with Operations() as seen:
                optimizer.step()
        assert operation in seen.names
        assert not seen.host_reads()


@check
def under_a_scaler_one_stages_overflow_skips_all_and_priming_passes():
    weight, scaler = torch.zeros((), requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam([weight], 0.0)
    tx = gradrail.accumulate(guarded(process_group=dist.group.WORLD), 2)
    handle = gradrail.attach(optimizer, tx)
    weight.grad = torch.zeros(())
    optimizer.step()
    assert optimizer.state
    optimizer.param_groups[0]["lr"] = 1.0
    for grad in (1.0, NAN if dist.get_rank() == 2 else 99.0, 3.0):
        optimizer.zero_grad()
        scaler.scale(weight * grad).backward()
        scaler.step(optimizer)
        scaler.update()
    assert handle.stepped
    assert (handle.metrics()[NORM], handle.metrics()["skip_nonfinite/skipped_steps"]) == (4, 1)


def make_meshes():
    MESHES["line"] = init_device_mesh("cpu", (WORLD,))
    MESHES["grid"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    MESHES["pair"] = dist.DeviceMesh("cpu", [0, 1])


if __name__ == "__main__":
    serve(CHECKS, WORLD, make_meshes)
