"""The timings of `make gpu`. Each ratio is a peer's time over ours, and a median of three races."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.utils import clip_grad_norm_

import gradrail
from benchmarks import low_precision as low
from benchmarks import muon, steps
from benchmarks.contenders import LIMITS, Gradients
from benchmarks.measure import ROUNDS, Contender, race
from benchmarks.tables import DTYPES, Row, at_least, duration, fastest, in_markdown
from benchmarks.workloads import WORKLOADS, Shapes, parameters

LIMIT = LIMITS["active"]
TARGETS = {("gpt2", "float32"): 1.25, ("many-small", "float32"): 5}


class Bench(NamedTuple):
    """Where the timings are taken. On the CPU it is a dry run, on a few small leaves."""

    device: str

    def shapes(self, shapes: Shapes) -> Shapes:
        if self.device == "cuda":
            return shapes
        return [tuple(min(length, 64) for length in shape) for shape in shapes[:3]]

    def cases(self) -> Iterator[tuple[Row, Gradients]]:
        for workload in ("gpt2", "lora", "many-small"):
            for name, dtype in DTYPES.items():
                grads = Gradients(self.shapes(WORKLOADS[workload]), dtype, self.device)
                yield {"workload": workload, "dtype": name}, grads

    def waited_for(self, call: Callable[[], object]) -> Contender:
        synchronize = torch.get_device_module(self.device).synchronize
        return Contender(lambda: (call(), synchronize()))

    def compared(self, entries: dict[str, Contender], peer: str, target: float = 0) -> Row:
        """The peer's time, and for each other its time and its ratio."""
        runs = [fastest(race(entries, ROUNDS if self.device == "cuda" else 1)) for _ in range(3)]
        row = {name: duration(statistics.median(run[name] for run in runs)) for name in runs[0]}
        for name in [name for name in row if name != peer]:
            ratio = statistics.median(run[peer] / run[name] for run in runs)
            row[name] += f", {at_least(ratio, target)}"
        return row


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """The replay of a CUDA graph. It keeps `call` alive, and so the tensors that the graph uses."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda: (graph.replay(), call)


def step(bench: Bench) -> Iterator[Row]:
    """Guard, clip and AdamW, beside torch's clip and fused AdamW."""
    for row, grads in bench.cases():
        entries = steps.of_torch(grads, LIMIT) | {
            "tx.step": steps.functional(grads, LIMIT),
            "Optimizer": steps.optimizer(grads, LIMIT),
        }
        yield row | bench.compared(
            entries, "torch", TARGETS.get((row["workload"], row["dtype"]), 1)
        )


def low_precision(bench: Bench) -> Iterator[Row]:
    """AdamW on gpt2 in bf16, beside torch's fused one, whose moments are bf16."""
    with torch.device(bench.device):
        params = parameters(bench.shapes(WORKLOADS["gpt2"]), torch.bfloat16)
    theirs = torch.optim.AdamW(params, steps.RATE, fused=True)
    for name in low.SETTINGS:
        pair = {"torch": theirs, "ours": low.ours(name, params)}
        entries = {key: bench.waited_for(optimizer.step) for key, optimizer in pair.items()}
        yield {"setting": name} | bench.compared(entries, "torch")


def graphs(bench: Bench) -> Iterator[Row]:
    """The replay of a captured `Optimizer`, beside torch's eager clip and fused AdamW."""
    for row, grads in bench.cases():
        call = steps.guarded_adamw(grads, LIMIT).step
        call()
        replay = grads.contender(captured(call) if grads.on_gpu else call)
        yield row | bench.compared(steps.of_torch(grads, LIMIT) | {"captured": replay}, "torch")


def orthogonalizing(bench: Bench) -> Iterator[Row]:
    """Muon's step, beside a plain float32 loop."""
    for name, (shapes, _) in muon.CASES.items():
        with torch.device(bench.device):
            pair = muon.contenders(bench.shapes(shapes))
        entries = {key: bench.waited_for(contender.call) for key, contender in pair.items()}
        yield {"matrices": name} | bench.compared(entries, "loop")


def clip(bench: Bench) -> Iterator[Row]:
    """The clip alone, beside torch's."""
    for row, grads in bench.cases():
        entries = grads.torch_both_ways(clip_grad_norm_, LIMIT) | {
            "update": grads.update(gradrail.clip_by_global_norm(LIMIT)),
            "drop-in": grads.function(gradrail.clip_grad_norm_, LIMIT),
        }
        yield row | bench.compared(entries, "torch", 1)


def other_routes(bench: Bench) -> Iterator[Row]:
    """The whole step without Triton, and attached to torch's fused AdamW."""
    for row, grads in bench.cases():
        entries = steps.of_torch(grads, LIMIT) | {
            "foreach": steps.optimizer(grads, LIMIT, "foreach"),
            "attach": steps.attached(grads, LIMIT),
        }
        yield row | bench.compared(entries, "torch")


TABLES = {x.__name__: x for x in (step, low_precision, graphs, orthogonalizing, clip, other_routes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=list(TABLES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else "A dry run on the CPU"
    print(f"{name}, torch {torch.__version__}. A ratio marked ! falls short of its target.")
    for table in map(TABLES.__getitem__, arguments.tables):
        for line in in_markdown(table, table(Bench(arguments.device))):
            print(line, flush=True)


if __name__ == "__main__":
    main()
