"""Trains a small transformer with Muon and AdamW. Run it again, and it resumes where it stopped."""

import argparse
from pathlib import Path

import torch
import transformer
from tqdm import tqdm

import gradrail


def optimizer_for(model: transformer.Transformer) -> gradrail.optim.Muon:
    """Muon is for the hidden matrices. The embeddings and the head do better under AdamW."""
    hidden = {param for param in model.blocks.parameters() if param.dim() == 2}
    matrices = [param for param in model.parameters() if param in hidden]
    others = [param for param in model.parameters() if param not in hidden]
    groups = [
        {"params": matrices, "lr": 0.02},
        {"params": others, "use_muon": False, "lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0},
    ]
    return gradrail.optim.Muon(groups, max_grad_norm=1.0, skip_nonfinite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--stop-after", type=int, help="leave the rest to another run")
    parser.add_argument("--log-every", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, default=Path("out/muon.pt"))
    options = parser.parse_args()

    model = transformer.Transformer()
    optimizer = optimizer_for(model)
    schedule = gradrail.warmup_cosine_schedule(1.0, max(options.steps // 20, 1), options.steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"resumed from {options.checkpoint} after step {scheduler.last_epoch}")

    last = min(options.stop_after or options.steps, options.steps)
    for step in tqdm(range(scheduler.last_epoch + 1, last + 1)):
        optimizer.zero_grad()
        loss = model(transformer.batch(step))
        loss.backward()
        optimizer.step()
        if step % options.log_every == 0:
            muon, adamw = scheduler.get_last_lr()
            norm = optimizer.metrics()["clip_by_global_norm/norm"]
            rates = f"Muon's rate {muon:.3g}, AdamW's rate {adamw:.3g}"
            tqdm.write(f"step {step}: loss {loss.item():.4f}, norm {norm:.3f}, {rates}")
        scheduler.step()

    options.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, options.checkpoint)
    print(f"held-out loss {transformer.held_out_loss(model):.6f}; saved {options.checkpoint}")


if __name__ == "__main__":
    main()
