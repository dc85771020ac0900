"""Fine-tunes a pretrained language model in the Hugging Face Trainer, under five AdamWs.

It reports each one's held-out loss, peak memory and time. `make finetune` runs it.
"""

import argparse
import contextlib
import math
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import bitsandbytes
import optree
import torch
import transformers
from bf16_products import ProductsInFloat32
from matplotlib.figure import Figure
from tqdm import tqdm

import gradrail
from gradrail.integrations.transformers import GradrailTrainer

ON_GPU = torch.cuda.is_available()
EVALUATIONS = 4


class Setup(NamedTuple):
    dtype: torch.dtype
    optimizer: type[torch.optim.Optimizer]
    options: dict[str, Any]


SETUPS = {
    "torch, float32": Setup(torch.float32, torch.optim.AdamW, {"fused": True}),
    "torch, bf16": Setup(torch.bfloat16, torch.optim.AdamW, {"fused": True}),
    "gradrail, bf16": Setup(torch.bfloat16, gradrail.optim.AdamW, {}),
    "gradrail, bf16, compensated, 8-bit": Setup(
        torch.bfloat16, gradrail.optim.AdamW, {"weights": "compensated", "moments": "8bit"}
    ),
    "bitsandbytes, bf16, 8-bit": Setup(torch.bfloat16, bitsandbytes.optim.AdamW8bit, {}),
}


class Result(NamedTuple):
    losses: dict[int, float]  # on held-out text, by step
    peak_bytes: int
    state_bytes: int
    step_seconds: float  # the median time of the clip and the optimizer


def fast_products() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if ON_GPU else ProductsInFloat32()


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Stopwatch(transformers.TrainerCallback):
    """Times the work from the end of each backward pass to the end of the optimizer's step."""

    def __init__(self, bar: tqdm) -> None:
        self.bar = bar
        self.started = 0.0
        self.seconds: list[float] = []

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self.started)
        self.bar.update()


class TimedTrainer(transformers.Trainer):
    stopwatch: Stopwatch

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with fast_products():
            loss = super().training_step(*args, **kwargs)
        self.stopwatch.started = now()
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with fast_products():
            return super().prediction_step(*args, **kwargs)


class TimedGradrailTrainer(TimedTrainer, GradrailTrainer):
    pass


def python_reference() -> str:
    """The text behind Python's `help()`. Its topics overlap, so each paragraph is kept once."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


def shuffled_blocks(arguments: argparse.Namespace) -> list[list[int]]:
    """The text's tokens, in blocks of one length."""
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else python_reference()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(tokens) // arguments.length
    if count <= arguments.held_out:
        raise ValueError(f"the text has only {count} blocks; give more, or a lower --held-out.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return tokens.unfold(0, arguments.length, arguments.length)[order].tolist()


def fine_tune(name: str, blocks: list[list[int]], arguments: argparse.Namespace) -> Result:
    setup = SETUPS[name]
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=setup.dtype, attn_implementation="eager"
    )
    options = transformers.TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        learning_rate=arguments.rate,
        per_device_train_batch_size=arguments.batch,
        per_device_eval_batch_size=arguments.batch,
        eval_strategy="steps",
        eval_steps=math.ceil(arguments.steps / EVALUATIONS),
        eval_on_start=True,
        save_strategy="no",
        dataloader_pin_memory=ON_GPU,
        disable_tqdm=True,
        report_to=[],
    )
    examples = [{"input_ids": block, "labels": block} for block in blocks]
    is_ours = setup.optimizer is gradrail.optim.AdamW
    trainer = (TimedGradrailTrainer if is_ours else TimedTrainer)(
        model,
        options,
        train_dataset=examples[arguments.held_out :],
        eval_dataset=examples[: arguments.held_out],
        optimizer_cls_and_kwargs=(setup.optimizer, {"lr": arguments.rate, **setup.options}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    with tqdm(desc=name, total=arguments.steps) as bar:
        trainer.stopwatch = Stopwatch(bar)
        trainer.add_callback(trainer.stopwatch)
        trainer.train()

    history = trainer.state.log_history
    state = optree.tree_leaves(trainer.optimizer.state_dict()["state"])
    return Result(
        losses={row["step"]: row["eval_loss"] for row in history if "eval_loss" in row},
        peak_bytes=peak_bytes(),
        state_bytes=sum(x.nbytes for x in state if torch.is_tensor(x)),
        step_seconds=statistics.median(trainer.stopwatch.seconds),
    )


def draw(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    losses, memory, times = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for place, (name, result) in enumerate(results.items()):
        # The loss before the first step would flatten the rest.
        trained = {step: loss for step, loss in result.losses.items() if step}
        losses.plot(trained.keys(), trained.values(), marker="o", label=name)
        memory.bar(place, result.peak_bytes / 1e9)
        times.bar(place, result.step_seconds * 1e3)
    losses.set(xlabel="step", ylabel="held-out loss")
    losses.legend()
    memory.set(ylabel="peak memory, in GB", xticks=[])
    times.set(ylabel="clip and optimizer, in ms for a step", xticks=[])
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name, or a folder")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--batch", type=int, default=2, help="blocks in a batch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a block")
    parser.add_argument("--held-out", type=int, default=24, help="blocks to evaluate on")
    parser.add_argument("--out", type=Path, default=Path("out/finetune"))
    arguments = parser.parse_args()

    # Each run has a process of its own, so that its peak memory is its own too.
    context = multiprocessing.get_context("forkserver")
    # gradrail is not among these, since after a fork its kernel would use only one thread.
    context.set_forkserver_preload(["bitsandbytes", "matplotlib.figure", "transformers.trainer"])
    blocks = shuffled_blocks(arguments)
    results = {}
    for name in SETUPS:
        with ProcessPoolExecutor(1, context) as pool:
            results[name] = pool.submit(fine_tune, name, blocks, arguments).result()

    print("| AdamW | loss before | loss after | state | peak memory | clip and step |")
    print("|---|---|---|---|---|---|")
    for name, result in results.items():
        before, *_, after = result.losses.values()
        print(
            f"| {name} | {before:.4f} | {after:.4f} | {result.state_bytes / 1e6:.0f} MB "
            f"| {result.peak_bytes / 1e6:.0f} MB | {result.step_seconds * 1e3:.0f} ms |"
        )
    draw(results, arguments.out / "finetune.png")


if __name__ == "__main__":
    main()
