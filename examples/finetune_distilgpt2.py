"""Fine-tunes distilgpt2 on this repository's docs, in a Hugging Face Trainer.

It does so twice: under `gradrail.Optimizer`, and with the Trainer's own clip and torch's AdamW.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradrail
from gradrail.integrations.transformers import GradrailTrainer

RATE, DECAY, MAX_NORM = 5e-5, 0.1, 1.0


def fine_tune(arguments: argparse.Namespace, tokens: torch.Tensor, ours: bool) -> list[float]:
    """The loss at each step."""
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    data = [{"input_ids": x, "labels": x} for x in tokens.unfold(0, 64, 64)]
    options = TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=RATE,
        weight_decay=DECAY,
        max_grad_norm=0 if ours else MAX_NORM,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    if ours:
        tx = gradrail.chain(
            gradrail.skip_nonfinite(),
            gradrail.clip_by_global_norm(MAX_NORM),
            gradrail.adamw(RATE, weight_decay=DECAY, mask=lambda path, leaf: leaf.dim() > 1),
        )
        # With no scheduler given, the Trainer drives the rate with its own.
        optimizers = gradrail.Optimizer(model.named_parameters(), tx), None
        trainer = GradrailTrainer(model, options, train_dataset=data, optimizers=optimizers)
    else:
        trainer = Trainer(model, options, train_dataset=data)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", default="out/distilgpt2")
    arguments = parser.parse_args()

    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    curves = [fine_tune(arguments, torch.tensor(tokens), ours) for ours in (True, False)]
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True), start=1):
        print(f"step {step}: loss {ours:.5f} under gradrail, {theirs:.5f} under torch")


if __name__ == "__main__":
    main()
