"""One set of gradients, and each way of clipping them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gradrail
from benchmarks.measure import Contender
from benchmarks.workloads import Shapes
from gradrail._targets import native

# The gradients are normal samples, so every norm and nearly every entry lies between these.
LIMITS = {"active": 0.01, "calm": 1e6}


class Gradients:
    """Parameters and their gradients, which `refill` writes anew, as a backward pass would."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: str = "cpu") -> None:
        self.source = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
        self.params = [torch.nn.Parameter(source.clone()) for source in self.source]
        self.grads = [source.clone() for source in self.source]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad
        self.bytes = sum(grad.nbytes for grad in self.grads)
        self.on_gpu = device == "cuda"

    def transpose(self) -> None:
        self.source, self.grads = [x.T for x in self.source], [x.T for x in self.grads]
        self.params = [torch.nn.Parameter(param.detach().T) for param in self.params]

    def refill(self) -> None:
        torch._foreach_copy_(self.grads, self.source)
        if self.on_gpu:
            torch.cuda.synchronize()

    def contender(self, call: Callable[[], object]) -> Contender:
        timed = (lambda: (call(), torch.cuda.synchronize())) if self.on_gpu else call
        return Contender(timed, self.refill)

    def update(self, tx: Any, inplace: bool = True, state: Any = None) -> Contender:
        """A transformation's `update`, with its state carried from call to call."""
        grads, params, state = self.grads, self.params, state or tx.init(self.params)

        def call() -> object:
            nonlocal state
            updates, state = tx.update(grads, state, params=params, inplace=inplace)
            return updates

        return self.contender(call)

    def fallback(self, tx: Any) -> Contender:
        """`update` as it runs where the C extension is not built."""
        update = self.update(tx).call

        def call() -> None:
            native.MISSING = "switched off for the benchmark"
            update()
            native.MISSING = None

        return self.contender(call)

    def fallback_operations(self) -> dict[str, Contender]:
        """The torch operations that the fallback needs for a float64 norm, and nothing else."""
        buckets = _buckets(self.grads)
        sizes = [sum(map(len, bucket)) for bucket in buckets]
        scratch, half = torch.empty(max(sizes), dtype=torch.float64), torch.tensor(0.5)
        pairs = [(bucket, scratch[:size]) for bucket, size in zip(buckets, sizes, strict=True)]

        def first(stages: int) -> None:
            for bucket, wide in pairs:
                wide.copy_(torch.cat(bucket) if len(bucket) > 1 else bucket[0])
                if stages > 1:
                    wide.dot(wide)
            if stages > 2:
                torch._foreach_mul_(self.grads[::-1], half)

        names = enumerate(["copy", "and sum", "and multiply"], start=1)
        return {name: self.contender(functools.partial(first, stages)) for stages, name in names}

    def function(self, clip: Callable[..., object], limit: float, **options: Any) -> Contender:
        return self.contender(functools.partial(clip, self.params, limit, **options))

    def torch_both_ways(self, clip: Callable[..., object], limit: float) -> dict[str, Contender]:
        return {f"torch/{way}": self.function(clip, limit, foreach=way) for way in (True, False)}

    def compiled(self, limit: float) -> Contender:
        return self.contender(functools.partial(_compiled_clip(), self.grads, torch.tensor(limit)))

    def optax_both_ways(self, limit: float) -> dict[str, Contender]:
        """Jitted optax, with its input donated and not."""
        import jax

        keeping, donating, duplicate = _jitted_clips()
        source, bound, spare = self.jax_source, jax.numpy.float32(limit), [None]

        def refill() -> None:
            spare[0] = jax.block_until_ready(duplicate(source))

        # One computation makes all the outputs, so waiting for the last waits for all.
        return {
            "optax/keep": Contender(lambda: keeping(source, bound)[-1].block_until_ready()),
            "optax/donate": Contender(
                lambda: donating(spare[0], bound)[-1].block_until_ready(), refill
            ),
        }

    @functools.cached_property
    def jax_source(self) -> list[Any]:
        import jax

        return [jax.numpy.array(jax.numpy.from_dlpack(source)) for source in self.source]

    def memory_limit(self, read: bool, write: bool) -> dict[str, Contender]:
        """A bare read of as many bytes in one buffer, or a read-write, or one after the other."""
        source, flat = self._flat
        reads = {
            "sum": flat.sum,
            "dot": functools.partial(flat.dot, flat),
            "max": flat.view(torch.int32).max,
        }
        then = functools.partial(flat.mul_, 0.5) if write else lambda: None
        return {
            f"limit/{name}": Contender(
                lambda first=first: (first(), then()), lambda: flat.copy_(source)
            )
            for name, first in (reads if read else {"none": lambda: None}).items()
        }

    @functools.cached_property
    def _flat(self) -> tuple[Tensor, Tensor]:
        return torch.randn(self.bytes // 4), torch.empty(self.bytes // 4)


def plain_clip(grads: list[Tensor], limit: Tensor | float) -> list[Tensor]:
    """What one would write by hand: differentiable, with none of the care."""
    norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(g) for g in grads]))
    factor = (limit / norm).clamp(max=1.0)
    return [grad * factor for grad in grads]


def _buckets(tensors: list[Tensor], most: int = 1 << 18) -> list[list[Tensor]]:
    """Runs of vectors that stay in the cache together."""
    buckets: list[list[Tensor]] = []
    filled = most
    for piece in [piece for tensor in tensors for piece in tensor.view(-1).split(most)]:
        if filled + len(piece) > most:
            buckets.append([])
            filled = 0
        buckets[-1].append(piece)
        filled += len(piece)
    return buckets


@functools.cache
def _compiled_clip() -> Callable[..., None]:
    def clip_in_place(grads: list[Tensor], limit: Tensor) -> None:
        for grad, clipped in zip(grads, plain_clip(grads, limit), strict=True):
            grad.copy_(clipped)

    return torch.compile(clip_in_place, fullgraph=True, dynamic=False)


@functools.cache
def _jitted_clips() -> tuple[Any, Any, Any]:
    import jax
    import optax

    def clip(grads: list[Any], limit: Any) -> Any:
        return optax.clip_by_global_norm(limit.astype(grads[0].dtype)).update(grads, ())[0]

    duplicate = jax.jit(lambda grads: jax.tree.map(jax.numpy.copy, grads))
    return jax.jit(clip), jax.jit(clip, donate_argnums=0), duplicate


def loop_leaf_norm(grads: list[Tensor], params: list[Tensor]) -> None:
    for grad in grads:
        grad.mul_((0.01 / grad.norm()).clamp(max=1.0))


def loop_leaf_rms(grads: list[Tensor], params: list[Tensor]) -> None:
    for grad in grads:
        grad.mul_((0.01 * grad.numel() ** 0.5 / grad.norm()).clamp(max=1.0))


@torch.no_grad()
def loop_agc(grads: list[Tensor], params: list[Tensor]) -> None:
    for grad, param in zip(grads, params, strict=True):
        limit = 0.01 * param.norm(dim=1, keepdim=True).clamp(min=1e-3)
        grad.mul_((limit / grad.norm(dim=1, keepdim=True)).clamp(max=1.0))


def guarded_clip(limit: float) -> gradrail.GradientTransformation:
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(limit))
