"""Learns word vectors by skip-gram with negative sampling (Mikolov et al. 2013).

The tables have room for far more words than a batch uses, as in a real vocabulary. A step costs
only the rows that were used, with a guard and a clip. The text is Python's own help.
"""

import argparse
import re
import time
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize
from tqdm import trange

import gradrail

WIDTH = 32
BATCH = 512
WINDOW = 3
NEGATIVES = 5

_words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
_counts = Counter(_words)
VOCABULARY = [word for word, count in _counts.most_common() if count >= 5]
_numbers = {word: number for number, word in enumerate(VOCABULARY)}
TEXT = torch.tensor([_numbers[word] for word in _words if word in _numbers])
NOISE = TEXT.bincount() ** 0.75


class SkipGram(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.centers = nn.Embedding(rows, WIDTH, sparse=True)
        self.contexts = nn.Embedding(rows, WIDTH, sparse=True)
        self.bias = nn.Parameter(torch.zeros(()))
        nn.init.normal_(self.centers.weight, std=0.1)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, places: Tensor) -> Tensor:
        """The loss of telling the neighbours of the words at some places from random words."""
        offsets = torch.randint_like(places, 1, WINDOW + 1) * (
            2 * torch.randint_like(places, 2) - 1
        )
        noise = NOISE.multinomial(len(places) * NEGATIVES, replacement=True).view(len(places), -1)
        others = self.contexts(torch.cat([TEXT[places + offsets, None], noise], 1))
        scores = (others * self.centers(TEXT[places, None])).sum(2) + self.bias
        return -(logsigmoid(scores[:, 0]) + logsigmoid(-scores[:, 1:]).sum(1)).mean()

    @torch.no_grad()
    def nearest(self, word: str) -> list[str]:
        vectors = normalize(self.centers.weight[: len(VOCABULARY)])
        closest = (vectors @ vectors[_numbers[word]]).topk(5).indices[1:]
        return [VOCABULARY[number] for number in closest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rows", type=int, default=1_000_000, help="those of each table")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = SkipGram(max(options.rows, len(VOCABULARY)))
    tx = gradrail.chain(
        gradrail.skip_nonfinite(),
        gradrail.clip_by_global_norm(1.0),
        gradrail.lazy(gradrail.adamw(0.01)),
    )
    optimizer = gradrail.Optimizer(model.parameters(), tx)
    places = WINDOW + torch.randperm(len(TEXT) - 2 * WINDOW)
    held_out, training = places.tensor_split([5000])
    print(f"held-out loss {model(held_out).item():.3f} at the start")

    seconds = []
    for _ in trange(options.steps):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (BATCH,))]).backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)

    print(f"held-out loss {model(held_out).item():.3f} at the end")
    print(f"a step of the optimizer took {torch.tensor(seconds).median() * 1e3:.2f} ms")
    for word in ("integer", "raise", "left"):
        print(f"near {word}: {', '.join(model.nearest(word))}")


if __name__ == "__main__":
    main()
