"""Each table of the benchmark. A ratio that falls short of its target is marked with `!`."""

import functools
import importlib.util
import itertools
import timeit
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torchopt
from torch._inductor.utils import fresh_inductor_cache
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradrail
from benchmarks import (
    chains,
    contenders,
    counts,
    functions,
    inner_loops,
    kernels,
    long_loops,
    maml,
    matrices,
    muon,
    optimizers,
    sparse,
    steps,
)
from benchmarks import low_precision as low
from benchmarks.contenders import LIMITS, Gradients, guarded_clip
from benchmarks.measure import ROUNDS, Contender, peak_extra_bytes, race
from benchmarks.workloads import WORKLOADS, Shapes, parameters
from gradrail._targets.triton.compiler import is_interpreting

Row = dict[str, str]
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
GPU_DTYPES = {**DTYPES, "fp16": torch.float16}
PEERS = ("torch", "torchopt", "optax", "compiled")
LARGE = ("large-matrices", "resnet50", "gpt2")
SPEEDUPS = {"maml-mlp": 3, "conv4": 3, "many-small": 5, "lora": 3} | dict.fromkeys(LARGE, 1)
STEP_SPEEDUPS = {
    "maml-mlp": 5,
    "conv4": 5,
    "many-small": 10,
    "lora": 4,
    "large-matrices": 1.4,
    "resnet50": 1.3,
    "gpt2": 1.3,
}
CHAIN_SPEEDUPS = {"maml-mlp": 4, "many-small": 6, "lora": 2.5, "resnet50": 1.2, "gpt2": 1.2}


def at_least(ratio: float, target: float = 0) -> str:
    return f"{ratio:.2f}x{' !' if ratio < target else ''}"


def at_most(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x{' !' if ratio > target else ''}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def in_markdown(table: Callable[..., Any], rows: Iterable[Row]) -> Iterator[str]:
    """The lines of a table, each as soon as its row is there."""
    yield f"\n## {table.__name__}\n\n{table.__doc__}\n"
    has_rows = False
    for row in rows:
        if not has_rows:
            yield f"| {' | '.join(row)} |\n{'|---' * len(row)}|"
        yield f"| {' | '.join(row.values())} |"
        has_rows = True
    if not has_rows:
        yield "Not run."


def best_of(entries: dict[str, Contender]) -> dict[str, float]:
    return fastest(race(entries))


def fastest(times: dict[str, float]) -> dict[str, float]:
    """Of the contenders named `name/variant`, the fastest stands for `name`."""
    best: dict[str, float] = {}
    for name, seconds in times.items():
        family = name.split("/")[0]
        best[family] = min(seconds, best.get(family, seconds))
    return best


def cases(workloads: list[str]) -> Iterator[tuple[Row, Gradients, float]]:
    for workload in workloads:
        for name, dtype in DTYPES.items():
            torch.compiler.reset()
            grads = Gradients(WORKLOADS[workload], dtype)
            for regime, limit in LIMITS.items():
                yield {"workload": workload, "dtype": name, "regime": regime}, grads, limit


def step(workloads: list[str]) -> Iterator[Row]:
    """Guard, active clip and AdamW: how many times longer each peer takes than `tx.step`."""
    for row, grads, limit in cases(workloads):
        if row.pop("regime") == "calm":  # the same passes
            continue
        large, wide = row["workload"] in LARGE, row["dtype"] == "float32"
        times = best_of(
            {
                "tx.step": steps.functional(grads, limit),
                "Optimizer": steps.optimizer(grads, limit),
                **steps.of_torch(grads, limit),
                **(steps.memory_limit(grads) if large else {}),
            }
        )
        ours, as_optimizer, floor = times["tx.step"], times["Optimizer"], times.get("limit")
        target, most = STEP_SPEEDUPS[row["workload"]] * wide, 1.15 if wide else 1.2
        row |= {"tx.step": duration(ours), "torch": at_least(times["torch"] / ours, target)}
        # One at a time, since each holds three copies of the parameters.
        for name in ("torchopt", "optax", "compiled"):
            row[name] = _beside_the_step(name, grads, limit, wide)
        yield row | {
            "torch / Optimizer": at_least(times["torch"] / as_optimizer, target),
            "tx.step / limit": at_most(ours / floor, most) if floor else "",
            "Optimizer / limit": at_most(as_optimizer / floor, most) if floor else "",
        }


def unclipped(workloads: list[str]) -> Iterator[Row]:
    """AdamW in float32 with no guard and no clip: how many times as long each peer takes."""
    for workload in workloads:
        times = race(steps.unclipped(Gradients(WORKLOADS[workload], torch.float32)))
        ours = times.pop("ours")
        ratios = {name: at_least(seconds / ours, 1) for name, seconds in times.items()}
        yield {"workload": workload, "ours": duration(ours), **ratios}


def transcendental(workloads: list[str]) -> Iterator[Row]:
    """A rule with each function: how many times as long the formula takes as torch operations."""
    for workload in [name for name in workloads if name in ("lora", "large-matrices")]:
        row = {"workload": workload}
        for name in functions.FORMULAS:
            times = race(functions.contenders(name, WORKLOADS[workload]))
            row[name] = at_least(times["torch"] / times["ours"], 1)
        yield row


def classes(workloads: list[str]) -> Iterator[Row]:
    """With a guard and a clip: how many times as long `Optimizer` takes as `optim.AdamW`."""
    for row, grads, limit in cases(workloads):
        if row.pop("regime") == "calm" or row.pop("dtype") != "float32":
            continue
        for setting in steps.SETTINGS:
            times = race(steps.beside_the_class(grads, limit, setting))
            ratio = at_least(times["Optimizer"] / times["AdamW"], 0.9)
            row[setting] = f"{duration(times['AdamW'])}, {ratio}"
        yield row


def further(workloads: list[str]) -> Iterator[Row]:
    """Each further optimizer's float32 step, and how many times as long its fastest peer takes."""
    chosen = [workload for workload in optimizers.SPEEDUPS if workload in workloads]
    for name in [*optimizers.IN_TORCH, *optimizers.ELSEWHERE] if chosen else ():
        row = {"optimizer": name}
        for workload in chosen:
            times = race(optimizers.contenders(name, WORKLOADS[workload]), rounds=7)
            ours = times.pop("ours")
            fastest = min(times, key=times.__getitem__)
            is_level = fastest == "fused" and workload in LARGE
            target = 1 if is_level else optimizers.SPEEDUPS[workload]
            row[workload] = f"{duration(ours)}, {at_least(times[fastest] / ours, target)}"
        yield row


def orthogonalizing(workloads: list[str]) -> Iterator[Row]:
    """Muon's step, and how many times as long a plain float32 loop takes."""
    for name, (shapes, target) in muon.CASES.items() if "lora" in workloads else ():
        times = race(muon.contenders(shapes))
        ratio = at_least(times["loop"] / times["ours"], target)
        yield {"matrices": name, "Muon": duration(times["ours"]), "loop / Muon": ratio}


def rows_and_matrices(workloads: list[str]) -> Iterator[Row]:
    """A guarded, clipped float32 step, and how many times as long torch's clip and a peer take."""
    for workload in [name for name in ("lora", "gpt2") if name in workloads]:
        row = {"workload": workload}
        for name, entries, target in [
            ("Adafactor, beside torch's", matrices.adafactors, 3.0),
            ("a rule by rows, beside fused AdamW", matrices.row_rules, 1.2),
        ]:
            times = fastest(race(entries(WORKLOADS[workload]), rounds=7))
            row[name] = (
                f"{duration(times['ours'])}, {at_least(times['peer'] / times['ours'], target)}"
            )
        times = matrices.soap_seconds(matrices.FOR_SOAP[workload])
        ratio = at_least(times["peer"] / times["ours"], 1)
        yield row | {"SOAP, beside pytorch_optimizer's": f"{duration(times['ours'])}, {ratio}"}


def matrix_memory(workloads: list[str]) -> Iterator[Row]:
    """The state, and the peak beyond it, of a guarded, clipped step in bytes per bf16 parameter."""
    cases = itertools.product(matrices.PEAKS, matrices.STORAGES) if "gpt2" in workloads else ()
    for name, storage in cases:
        sizes = dict(matrices.peaks(name, storage))
        row = {"optimizer": name, "storage": storage, "state": f"{sizes.pop('state'):.2f}"}
        yield row | {use: f"{x:.2f}{' !' * (x > matrices.PEAKS[name])}" for use, x in sizes.items()}


def sparse_step(workloads: list[str]) -> Iterator[Row]:
    """A table of 1 M x 64: how many times as long torch's class takes, with no guard or clip."""
    for name, listed in (
        itertools.product(sparse.SPEEDUPS, [256, 4096, 65536]) if "gpt2" in workloads else ()
    ):
        times = race(sparse.contenders(name, 1_000_000, listed))
        row = {"class": name, "rows": str(listed), "our step": duration(times["ours"])}
        row["alone"] = at_least(times["torch"] / times["ours"], sparse.SPEEDUPS[name])
        yield row | {"with a guard and a clip": at_least(times["torch"] / times["guarded"])}


def sparse_growth(workloads: list[str]) -> Iterator[Row]:
    """4096 rows of a table of 1 M and not 100,000: the ratio of the times, and our peak memory."""
    for name in sparse.SPEEDUPS if "gpt2" in workloads else ():
        entries = {
            f"{key} {length}": contender
            for length in (100_000, 1_000_000)
            for key, contender in sparse.contenders(name, length, 4096).items()
        }
        times = race(entries)
        row = {"class": name}
        for key, label in {
            "ours": "ours",
            "guarded": "with a guard and a clip",
            "torch": "torch's",
        }.items():
            row[label] = at_least(times[f"{key} 1000000"] / times[f"{key} 100000"])
        peak = peak_extra_bytes(entries["guarded 1000000"])
        yield row | {"peak": f"{torch.nan if peak is None else peak / 1e6:.1f} MB"}


def low_precision_step(workloads: list[str]) -> Iterator[Row]:
    """AdamW's step on bf16 parameters, and its speed as a multiple of that with float32 moments."""
    chosen = {
        name: parameters(WORKLOADS[name], torch.bfloat16) for name in LARGE if name in workloads
    }
    makers = {name: functools.partial(low.ours, name) for name in low.SETTINGS if name != low.PLAIN}
    if importlib.util.find_spec("torchao"):
        makers["torchao's `AdamW8bit`"] = low.torchaos
    if importlib.util.find_spec("bitsandbytes"):
        makers["bitsandbytes' `AdamW8bit`"] = low.bitsandbytes
    for name, make in makers.items() if chosen else ():
        row = {"setting": name}
        for workload, params in chosen.items():
            pair = {"plain": low.ours(low.PLAIN, params), "own": make(params)}
            rounds = ROUNDS if name in low.SETTINGS else 3  # the peers take seconds
            times = race({key: Contender(x.step) for key, x in pair.items()}, rounds)
            speed = at_least(times["plain"] / times["own"], low.SPEEDS.get(name, 0))
            row[workload] = f"{duration(times['own'])}, {speed}"
        yield row


def low_precision_memory(workloads: list[str]) -> Iterator[Row]:
    """AdamW's state on gpt2 in bf16, and the peak extra memory of its uses, in bytes per entry."""
    for name in low.SETTINGS if "gpt2" in workloads else ():
        params = parameters(WORKLOADS["gpt2"], torch.bfloat16)
        count = sum(param.numel() for param in params)
        sizes = {use: torch.nan if x is None else x / count for use, x in low.peaks(name, params)}
        yield {"setting": name} | {use: f"{size:.2f}" for use, size in sizes.items()}


def _beside_the_step(name: str, grads: Gradients, limit: float, wide: bool) -> str:
    if name == "torchopt":
        peer = steps.of_torchopt(grads, limit)
    elif len(grads.grads) > 1000 or not wide:  # these take minutes to compile
        return ""
    elif name == "optax":
        peer = steps.of_optax(grads, limit)
    else:
        peer = steps.of_torch(grads, limit, compiled=True)[name]
    times = race({"ours": steps.functional(grads, limit), name: peer})
    return at_least(times[name] / times["ours"], 1)


def any_chain(workloads: list[str]) -> Iterator[Row]:
    """`Optimizer.step`: how many times longer torch's clip and fused AdamW take."""
    for row, grads, limit in cases(workloads):
        if row.pop("regime") == "calm":
            continue
        workload, peers, most = row["workload"], steps.of_torch(grads, limit), 0
        for name, make in chains.CHAINS.items():
            ours = steps.with_chain(grads, make(len(grads.grads)))
            times = best_of({"ours": ours, **peers})
            target = (STEP_SPEEDUPS if name == "adamw" else CHAIN_SPEEDUPS).get(workload, 0)
            target = target if row["dtype"] == "float32" else name == "partition"
            row[name] = at_least(times["torch"] / times["ours"], target)
            most = max(most, peak_extra_bytes(ours) or 0)
        share = most / sum(grad.numel() for grad in grads.grads)
        shown = f"{share:.2f}{' !' if share > 0.5 else ''}" if workload in LARGE else ""
        yield row | {"extra bytes for each entry": shown}


def sharded(workloads: list[str]) -> Iterator[Row]:
    """Guard, clip and AdamW on two FSDP2 ranks: how many times longer torch takes."""
    for workload in workloads:
        times = chains.on_two_ranks(WORKLOADS[workload])
        ratio = at_least(times["torch"] / times["ours"], 1)
        yield {"workload": workload, "Optimizer": duration(times["ours"]), "torch": ratio}


def clip(workloads: list[str]) -> Iterator[Row]:
    """In-place clip: how many times longer each peer takes than `update`."""
    for row, grads, limit in cases(workloads):
        large, calm = row["workload"] in LARGE, row["regime"] == "calm"
        peers = {
            **grads.torch_both_ways(clip_grad_norm_, limit),
            "torchopt": grads.update(torchopt.clip_grad_norm(limit)),
        }
        # After seven minutes inductor had not compiled 2000 leaves, nor had XLA in bf16.
        if len(grads.grads) < 1000 or row["dtype"] == "float32":
            peers |= grads.optax_both_ways(limit)
        if len(grads.grads) < 1000:
            peers["compiled"] = grads.compiled(limit)
        ours = {
            "update": grads.update(gradrail.clip_by_global_norm(limit)),
            "drop-in": grads.function(gradrail.clip_grad_norm_, limit),
        }
        times = best_of(ours | peers | (grads.memory_limit(True, not calm) if large else {}))
        update, drop_in, floor = times.pop("update"), times.pop("drop-in"), times.pop("limit", None)
        target = SPEEDUPS[row["workload"]]
        targets = dict.fromkeys(times, target) | ({"torch": 2.5} if large and calm else {})
        yield {
            **row,
            "update": duration(update),
            **dict.fromkeys(PEERS, ""),
            **{name: at_least(time / update, targets[name]) for name, time in times.items()},
            "fastest peer / drop-in": at_least(min(times.values()) / drop_in, target),
            "update / limit": at_most(update / floor, 1.15) if floor else "",
            "drop-in / limit": at_most(drop_in / floor, 1.15) if floor else "",
        }


def others(workloads: list[str]) -> Iterator[Row]:
    """The guard's cost, the value clip and functional mode."""
    for row, grads, limit in cases(workloads):

        def checked_clip(params: list[torch.Tensor], limit: float) -> None:
            if torch.stack([param.grad.isfinite().all() for param in params]).all():
                clip_grad_norm_(params, limit)

        tx = gradrail.clip_by_global_norm(limit)
        large, calm = row["workload"] in LARGE, row["regime"] == "calm"
        norm = best_of(
            {
                "clip": grads.update(tx),
                "guarded": grads.update(guarded_clip(limit)),
                "checked": grads.function(checked_clip, limit),
                "functional": grads.update(tx, inplace=False),
                "torchopt": grads.update(torchopt.clip_grad_norm(limit), inplace=False),
                **grads.torch_both_ways(clip_grad_norm_, limit),
            }
        )
        value = best_of(
            {
                "update": grads.update(gradrail.clip_by_value(limit)),
                "drop-in": grads.function(gradrail.clip_grad_value_, limit),
                **grads.torch_both_ways(clip_grad_value_, limit),
                **(grads.memory_limit(read=calm, write=not calm) if large else {}),
            }
        )
        most = 1.15 if row["workload"] in ("lora", *LARGE) else torch.inf
        yield {
            **row,
            "guarded / clip": at_most(norm["guarded"] / norm["clip"], most),
            "the same in torch": at_least(norm["checked"] / norm["torch"]),
            "value: torch / update": at_least(value["torch"] / value["update"], 2),
            "value: torch / drop-in": at_least(value["torch"] / value["drop-in"], 2),
            "value: update / limit": at_least(value["update"] / value["limit"]) if large else "",
            "functional: torchopt / ours": at_least(norm["torchopt"] / norm["functional"], 1),
        }


def fallback(workloads: list[str]) -> Iterator[Row]:
    """Without the extension: torch's time over ours, and bare operations as shares of torch's."""
    for row, grads, limit in cases(workloads):
        if row.pop("regime") == "calm":
            continue
        bare = grads.fallback_operations()
        ours = {k: grads.fallback(gradrail.clip_by_global_norm(x)) for k, x in LIMITS.items()}
        times = best_of(ours | bare | grads.torch_both_ways(clip_grad_norm_, limit))
        target = 0.9 * (row["dtype"] == "float32" and row["workload"] in ("lora", *LARGE))
        row |= {name: at_least(times["torch"] / times[name], target) for name in ours}
        yield row | {name: at_least(times[name] / times["torch"]) for name in bare}


def derivatives(workloads: list[str]) -> Iterator[Row]:
    """Forward and backward through an active clip, beside plain per-leaf autograd."""
    for workload in [name for name in workloads if name in ("maml-mlp", "conv4", "many-small")]:
        inputs = [torch.randn(shape, requires_grad=True) for shape in WORKLOADS[workload]]
        cotangents = [torch.randn_like(x) for x in inputs]
        tx = gradrail.clip_by_global_norm(0.01)
        forwards = {
            "ours": lambda x, tx=tx, state=tx.init(inputs): tx.update(x, state, inplace=False)[0],  # noqa: B008
            "plain": lambda x: contenders.plain_clip(x, 0.01),
        }
        times = race(
            {
                name: Contender(lambda f=f, x=inputs, g=cotangents: torch.autograd.grad(f(x), x, g))
                for name, f in forwards.items()
            }
        )
        speedup = at_least(times["plain"] / times["ours"], 1.5)
        yield {"workload": workload, "ours": duration(times["ours"]), "plain / ours": speedup}


def inner_loop(workloads: list[str]) -> Iterator[Row]:
    """Five steps forward and backward: speed and peak memory, as multiples of a plain loop's."""
    for workload in [name for name in workloads if name in ("maml-mlp", "conv4")]:
        shapes = WORKLOADS[workload]
        for name, pair in inner_loops.LOOPS.items():
            row = {"workload": workload, "loop": name}
            for mode, target in [("backward()", 2), ("func.grad", 1.5), ("vmap", 1.2)]:
                inputs = inner_loops.Inputs(shapes, mode == "vmap", pair.learnt(len(shapes)))
                make = inputs.under_grad if mode == "func.grad" else inputs.contender
                entries = {"ours": make(pair.ours), "plain": make(pair.plain)}
                times = race(entries)
                ours, plain = (peak_extra_bytes(entry) or torch.nan for entry in entries.values())
                row.setdefault("ours", duration(times["ours"]))
                row[mode] = at_least(times["plain"] / times["ours"], target)
                row[f"memory, {mode}"] = at_most(ours / plain, 1)
            yield row


def compiled_loop(workloads: list[str]) -> Iterator[Row]:
    """The first of those loops under `torch.compile`, as multiples of the plain one's times."""
    ours, plain, _ = inner_loops.LOOPS["step"]
    for workload in [name for name in workloads if name == "maml-mlp"]:
        inputs = inner_loops.Inputs(WORKLOADS[workload], batched=False)
        entries, compiling = {}, {}
        with fresh_inductor_cache():
            torch.compile(lambda x: (x * 2).sum())(torch.ones(99))  # which starts the compiler
            for name, loop in [("plain", plain), ("ours", ours)]:
                entries[name] = inputs.contender(inner_loops.compiled(loop))
                compiling[name] = timeit.timeit(entries[name].call, number=1)
            times = race(entries)
        yield {
            "workload": workload,
            "compiling": f"{compiling['ours']:.0f} s",
            "compiling / plain": at_most(compiling["ours"] / compiling["plain"], 3),
            "running": duration(times["ours"]),
            "running / plain": at_most(times["ours"] / times["plain"], 1.2),
        }


def starting(workloads: list[str]) -> Iterator[Row]:
    """Making an AdamW for each leaf and taking its first step, as for a step inside `backward`."""
    for workload in [name for name in workloads if name == "lora"]:
        params = Gradients(WORKLOADS[workload], torch.float32).params

        def start(kind: Any, params: Any = params) -> None:
            for param in params:
                kind([param]).step()

        kinds = {"ours": gradrail.optim.AdamW, "torch": torch.optim.AdamW}
        times = race({key: Contender(functools.partial(start, x)) for key, x in kinds.items()})
        yield {
            "optimizers": str(len(params)),
            "ours": duration(times["ours"]),
            "ours / torch": at_most(times["ours"] / times["torch"], 1.5),
        }


def many_parts(workloads: list[str]) -> Iterator[Row]:
    """A step of a `partition` of AdamWs over 80 square leaves, beside one of two parts."""
    for side in (64, 256) if "lora" in workloads else ():
        grads = Gradients([(side, side)] * 80, torch.float32)

        def stepping(parts: int, grads: Gradients = grads) -> Contender:
            optimizers = {part: gradrail.adamw(1e-3) for part in range(parts)}
            tx = gradrail.partition(optimizers, [index % parts for index in range(80)])
            return grads.contender(gradrail.Optimizer(grads.params, tx).step)

        times = race({str(parts): stepping(parts) for parts in (2, 16, 40)})
        ratios = {f"{x} parts": at_most(times[x] / times["2"], 1.5) for x in ("16", "40")}
        yield {"side": str(side), "2 parts": duration(times["2"]), **ratios}


def outer_step(workloads: list[str]) -> Iterator[Row]:
    """MAML's whole outer step: how many times as long torchopt takes, with no guard or clip."""
    for name, target in [("sgd", 1), ("adam", 1.5)] if "maml-mlp" in workloads else ():
        times = race(maml.contenders(name))
        ratio = at_least(times["torchopt"] / times["ours"], target)
        yield {"inner optimizer": name, "ours": duration(times["ours"]), "torchopt": ratio}


def inner_peers(workloads: list[str]) -> Iterator[Row]:
    """The first of those loops beside torchopt's, and the bytes that are saved for going back."""
    ours, plain, _ = inner_loops.LOOPS["step"]
    for workload in [name for name in workloads if name in ("maml-mlp", "conv4")]:
        for mode in ("backward()", "vmap"):
            inputs = inner_loops.Inputs(WORKLOADS[workload], batched=mode == "vmap")
            loops = {"ours": ours, "torchopt": inner_loops.of_torchopt}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*batching rule")  # in torchopt's Adam
                times = race({name: inputs.contender(loop) for name, loop in loops.items()})
            yield {
                "workload": workload,
                "mode": mode,
                "torchopt / ours": at_least(times["torchopt"] / times["ours"], 1),
                "our clip saves": at_most(inputs.saved(inner_loops.our_clip), 1.2),
                "our chain saves": at_most(inputs.saved(ours), 4),
                "plain saves": at_least(inputs.saved(plain)),
            }


def long_loop(workloads: list[str]) -> Iterator[Row]:
    """A hypergradient through many steps of guard, clip and Adam: `unroll` beside the loop."""
    for count in (100, 1000) if "conv4" in workloads else ():
        runs = {"unroll": gradrail.unroll, "loop": long_loops.plain_loop}
        entries = {name: long_loops.hypergradient(run, count) for name, run in runs.items()}
        times, is_held = race(entries, rounds=3), count == 1000
        ours, theirs = (peak_extra_bytes(entry) or torch.nan for entry in entries.values())
        yield {
            "steps": str(count),
            "unroll": duration(times["unroll"]),
            "its memory": f"{ours / 1e6:.0f} MB",
            "time / the loop's": at_most(
                times["unroll"] / times["loop"], 1.5 if is_held else torch.inf
            ),
            "the loop's memory / ours": at_least(theirs / ours, 10 * is_held),
        }


def _settled(grads: Gradients, tx: Any, active: bool) -> Contender:
    """A rule past its warm-up, with a full window of norms below or above the real one."""
    tiny = [torch.zeros(1) for _ in grads.grads]
    norm, state = float(gradrail.global_norm(grads.source)), tx.init(tiny)
    for size in norm * (0.5 if active else 2) * (1 + 0.01 * torch.randn(1000)):
        tiny[0].fill_(size)
        _, state = tx.update(tiny, state)
    # Always from this state, so that the rule does not adapt to the one norm that it is shown.
    return grads.contender(functools.partial(tx.update, grads.grads, state))


def global_rules(workloads: list[str]) -> Iterator[Row]:
    """Each rule driven by the global norm: its time over that of `clip_by_global_norm`."""
    for row, grads, limit in cases([name for name in workloads if name in ("lora", "resnet50")]):
        active = row["regime"] == "active"
        rules = {
            "clip_by_quantile": gradrail.clip_by_quantile(),
            "clip_by_zscore": gradrail.clip_by_zscore(max_norm=torch.inf),
            "skip_outliers": gradrail.skip_outliers(),
        }
        entries = {name: _settled(grads, tx, active) for name, tx in rules.items()}
        times = race(entries | {"clip": grads.update(gradrail.clip_by_global_norm(limit))})
        yield row | {name: at_most(times[name] / times["clip"], 1.2) for name in rules}


def monitor(workloads: list[str]) -> Iterator[Row]:
    """A guard and a clip with `monitor` before them: the time over that without it.

    At a new peak it also keeps the leaves' norms, which with `window=1` is at every step.
    """
    for row, grads, limit in cases([x for x in workloads if x in ("lora", "resnet50", "gpt2")]):
        guarded = gradrail.skip_nonfinite().chain(gradrail.clip_by_global_norm(limit))
        watching = {"monitor": gradrail.monitor(), "at a new peak": gradrail.monitor(1)}
        entries = {name: grads.update(tx.chain(guarded)) for name, tx in watching.items()}
        times = race(entries | {"plain": grads.update(guarded)})
        yield row | {
            "monitor": at_most(times["monitor"] / times["plain"], 1.1),
            "at a new peak": at_most(times["at a new peak"] / times["plain"], torch.inf),
        }


def leaf_rules(workloads: list[str]) -> Iterator[Row]:
    """Each per-leaf rule, active on lora: how many times longer a plain torch loop takes."""
    rules = {
        "clip_by_leaf_norm": (gradrail.clip_by_leaf_norm(0.01), contenders.loop_leaf_norm),
        "clip_by_leaf_rms": (gradrail.clip_by_leaf_rms(0.01), contenders.loop_leaf_rms),
        # Against the loop without the moving average, which can only be the faster one.
        "clip_by_leaf_ema": (gradrail.clip_by_leaf_ema(warmup=1), contenders.loop_leaf_norm),
        "clip_by_param_norm": (gradrail.clip_by_param_norm(), contenders.loop_agc),
    }
    for row, grads, _ in cases([name for name in workloads if name == "lora"]):
        if row.pop("regime") == "active":
            for name, (tx, loop) in rules.items():
                plain = grads.contender(functools.partial(loop, grads.grads, grads.params))
                times = race({"ours": grads.update(tx), "loop": plain})
                row[name] = at_least(times["loop"] / times["ours"], 2)
            yield row


def memory(workloads: list[str]) -> Iterator[Row]:
    """Peak extra resident memory of an active clip or a whole step, as a share of the gradients."""
    for row, grads, limit in cases([name for name in workloads if name in LARGE]):
        if row.pop("regime") == "active":
            tx = gradrail.clip_by_global_norm(limit)
            entries = {
                "update": (grads.update(tx), 0.01),
                "drop-in": (grads.function(gradrail.clip_grad_norm_, limit), 0.01),
                "tx.step": (steps.functional(grads, limit), 0.01),
                "Optimizer": (steps.optimizer(grads, limit), 0.01),
                "functional": (grads.update(tx, inplace=False), 1.01),
                "fallback": (grads.fallback(tx), torch.inf),
                "torch": (grads.function(clip_grad_norm_, limit), torch.inf),
            }
            for name, (contender, most) in entries.items():
                extra = peak_extra_bytes(contender)
                share = torch.nan if extra is None else extra / grads.bytes
                row[name] = f"{share:.2%}{' !' if share > most else ''}"
            yield row


def row_memory(workloads: list[str]) -> Iterator[Row]:
    """Peak extra resident memory of the rules that scale rows, as a multiple of one large leaf."""
    rules = {
        "clip_per_example": gradrail.clip_per_example(0.01),
        "with reduce=None": gradrail.clip_per_example(0.01, reduce=None),
        "clip_by_param_norm": gradrail.clip_by_param_norm(),
    }
    for name, dtype in DTYPES.items() if "resnet50" in workloads else ():
        for shape, transposed in itertools.product([(16, 1 << 21), (8192, 4096)], [False, True]):
            grads = Gradients([shape[::-1] if transposed else shape], dtype)
            if transposed:
                grads.transpose()
            grads.params = [x.detach() for x in grads.params]  # or functional mode keeps a graph
            row = {"leaf": f"{shape}{', transposed' * transposed}", "dtype": name}
            for rule, tx in rules.items():
                peaks = [peak_extra_bytes(grads.update(tx, mode)) for mode in (True, False)]
                most = max(torch.nan if peak is None else peak for peak in peaks)
                row[rule] = at_most(most / grads.bytes, 1.2)
            yield row


def window(workloads: list[str]) -> Iterator[Row]:
    """`clip_by_quantile` with a window of 100,000 and not 10,000: the ratio of the times."""

    def filled(length: int, norms: Callable[[torch.Tensor], torch.Tensor]) -> Contender:
        tx, grads = gradrail.clip_by_quantile(window=length), [torch.ones(1)]
        state = tx.init(grads)
        state["clip_by_quantile"]["_norms"].copy_(norms(torch.linspace(-1, 1, length)))
        state["clip_by_quantile"]["_step"].fill_(length)
        return Contender(lambda: tx.update(grads, state, inplace=False))

    courses = {"noise": torch.rand_like, "rise": torch.exp, "rise and fall": torch.cos}
    for name, norms in courses.items() if "maml-mlp" in workloads else ():
        times = race({"short": filled(10_000, norms), "long": filled(100_000, norms)})
        yield {"norms": name, "ratio": at_most(times["long"] / times["short"], 15)}


def scaling(workloads: list[str]) -> Iterator[Row]:
    """Guard, clip and AdamW on ten times the leaves, or leaves of ten times the size."""
    usual = {name: WORKLOADS[name] for name in ("many-small", "resnet50") if name in workloads}
    if "many-small" in usual:  # which fits in the cache, while this does not
        usual["many-small, ten times over"] = usual["many-small"] * 10
    for name, shapes in usual.items():
        grown = {"leaves": shapes * 10, "size": [(10 * first, *rest) for first, *rest in shapes]}
        for what, larger in grown.items():
            small, large = (functools.partial(_guarded_step, x) for x in (shapes, larger))
            peaks = [
                peak_extra_bytes(Contender(lambda make=x: make().call())) for x in (small, large)
            ]
            times = race({"small": small(), "large": large()})
            row = {"workload": name, "ten times the": what}
            row["time"] = at_most(times["large"] / times["small"], 12)
            yield row | {"memory": at_most((peaks[1] or torch.nan) / (peaks[0] or 1), 12)}


def _guarded_step(shapes: Shapes) -> Contender:
    optimizer = gradrail.optim.AdamW(parameters(shapes), steps.RATE, **matrices.GUARDED)
    return Contender(optimizer.step)


def training_step(workloads: list[str]) -> Iterator[Row]:
    """An active clip's share of a whole step: forward, backward, clip and fused AdamW."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    sine = [torch.nn.Linear(1, 40), torch.nn.ReLU(), torch.nn.Linear(40, 40), torch.nn.ReLU()]
    models = {
        "maml-mlp, 10 points": (torch.nn.Sequential(*sine, torch.nn.Linear(40, 1)), (10, 1)),
        "3 M transformer, 256 tokens": (torch.nn.TransformerEncoder(layer, 4), (4, 64, 256)),
    }
    for name, (model, shape) in models.items():
        backward, step = _halves_of_a_step(model, torch.randn(shape))
        params = list(model.parameters())
        clips = {"ours": gradrail.clip_grad_norm_, "torch": clip_grad_norm_}
        entries = {
            k: Contender(functools.partial(f, params, 1e-9), backward) for k, f in clips.items()
        }
        times = race(entries | {"rest": Contender(lambda b=backward, s=step: (b(), s()))})
        shares = {k: f"{times[k] / (times[k] + times['rest']):.1%}" for k in clips}
        yield {"model": name, "step without a clip": duration(times["rest"]), **shares}


def _halves_of_a_step(model: torch.nn.Module, x: torch.Tensor) -> tuple[Callable[[], None], Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def backward() -> None:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()

    return backward, optimizer.step


def triton_counts(workloads: list[str]) -> Iterator[Row]:
    """Under TRITON_INTERPRET=1: the launches, and the bytes that move for each parameter."""
    for name, prepare in kernels.CASES.items() if is_interpreting() else ():
        found = {label: kernels.count(prepare, dtype) for label, dtype in GPU_DTYPES.items()}
        yield {"call": name} | {label: f"{x}, {moved:.0f}" for label, (x, moved) in found.items()}


def triton_host(workloads: list[str]) -> Iterator[Row]:
    """The host's time with no launches, and how many times as long torch's CPU step takes."""
    for name, prepare in kernels.CASES.items() if "gpt2" in workloads else ():
        row = {"call": name}
        for leaves in (148, 2000):
            with kernels.without_launches():
                pair = {"ours": prepare, "torch": counts.of_torch}
                times = race({key: kernels.on_the_host(x, leaves) for key, x in pair.items()})
            ratio = at_least(times["torch"] / times["ours"], 1)
            row[f"{leaves} leaves"] = f"{duration(times['ours'])}, {ratio}"
        yield row


def gpu_counts(workloads: list[str]) -> Iterator[Row]:
    """Without Triton: the launches and passes that a GPU would be asked for on gpt2."""
    for name, prepare in counts.CASES.items() if "gpt2" in workloads else ():
        row = {"call": name}
        for label, dtype in GPU_DTYPES.items():
            launches, passes = counts.count(prepare, dtype)
            row[label] = f"{launches}, {passes:.0f}"
        yield row


TABLES = [
    step,
    unclipped,
    transcendental,
    classes,
    further,
    orthogonalizing,
    rows_and_matrices,
    matrix_memory,
    sparse_step,
    sparse_growth,
    low_precision_step,
    low_precision_memory,
    any_chain,
    sharded,
    clip,
    others,
    fallback,
    derivatives,
    inner_loop,
    compiled_loop,
    starting,
    many_parts,
    outer_step,
    inner_peers,
    long_loop,
    global_rules,
    monitor,
    leaf_rules,
    memory,
    row_memory,
    window,
    scaling,
    training_step,
    triton_counts,
    triton_host,
    gpu_counts,
]
