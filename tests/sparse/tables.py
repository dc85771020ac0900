"""Sparse gradients, and what a lazy step on them must give."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROWS, WIDTH = 12, 3


def listing(rows, shape=(ROWS, WIDTH), dtype=torch.float32, values=None):
    """An uncoalesced gradient, as `Embedding(sparse=True)` makes one."""
    values = torch.randn(len(rows), *shape[1:]).to(dtype) if values is None else values
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def mask_of(gradient):
    """True in the rows that a gradient lists."""
    if not gradient.is_sparse:
        return torch.ones(gradient.shape, dtype=torch.bool)
    mask = torch.zeros(gradient.shape, dtype=torch.bool)
    mask[tuple(gradient.coalesce().indices())] = True
    return mask


class LazyPeer:
    """One of torch's dense optimizers in float64, whose step is undone in the unlisted rows."""

    def __init__(self, make, params):
        self.params = [x.detach().double().clone().requires_grad_() for x in params]
        self.optimizer = make(self.params)

    def step(self, grads, masks=None):
        masks = masks or [x if x is None else mask_of(x) for x in grads]
        state = self.optimizer.state
        befores = [
            {k: x.clone() for k, x in {**state[p], None: p.detach()}.items()} for p in self.params
        ]
        for param, gradient in zip(self.params, grads, strict=True):
            param.grad = None if gradient is None else gradient.double().to_dense()
        self.optimizer.step()
        for param, mask, before in zip(self.params, masks, befores, strict=True):
            for key, x in (
                {**state[param], None: param.detach()}.items() if mask is not None else ()
            ):
                if x.shape == param.shape:
                    x.copy_(x.where(mask, before.get(key, 0.0)))

    def weights(self, dtype=torch.float32):
        return [param.detach().to(dtype) for param in self.params]


class WholeTables(TorchDispatchMode):
    """Records each operation that makes or goes over a dense tensor with so many rows."""

    _BY_ROWS = frozenset(["index_select", "index", "index_put_", "detach", "slice", "alias"])

    def __init__(self, rows):
        super().__init__()
        self._rows = rows
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        dense = [x for x in tree_leaves([args, result]) if getattr(x, "layout", 0) == torch.strided]
        name = func.__name__.split(".")[0]
        if name not in self._BY_ROWS and any(x.numel() >= self._rows for x in dense):
            self.names.append(name)
        return result
