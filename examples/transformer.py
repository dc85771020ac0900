"""What the language examples share: a small transformer, and a text for it to learn.

The text is the help on the language that comes with Python, so nothing is downloaded.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

CONTEXT = 64
BATCH = 16

_text = torch.tensor(list("\n".join(topics.values()).encode("ascii", errors="ignore")))
TRAINING, HELD_OUT = _text.tensor_split([len(_text) * 9 // 10])


class Transformer(nn.Module):
    def __init__(self, seed: int = 0, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(128, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 128)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each byte of some rows from those before it."""
        x = self.tokens(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), rows[:, 1:].flatten())


def batch(step: int, text: Tensor = TRAINING, size: int = BATCH) -> Tensor:
    """It depends only on the step, so a resumed run sees what the unbroken one would."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (size, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)]


@torch.no_grad()
def held_out_loss(model: Transformer) -> float:
    return model(batch(0, HELD_OUT, 128)).item()
