"""What the tests of `low_precision` share."""

import torch

import gradrail
from gradrail._state.entries import entries_of
from tests.support import copy, random_like

HALVES = [torch.bfloat16, torch.float16]
SETTINGS = {
    "compensated": {"weights": "compensated"},
    "stochastic": {"weights": "stochastic"},
    "bf16": {"moments": torch.bfloat16},
    "8bit": {"moments": "8bit"},
    "both": {"weights": "stochastic", "moments": "8bit"},
}


def a_tree(dtype=torch.bfloat16):
    """Whole blocks, a last block that is not full, and leaves that are too small for codes."""
    shapes = {"whole": (33, 128), "ragged": (41, 101), "bias": (7,), "none": (0, 3), "single": ()}
    generator = torch.Generator().manual_seed(1)
    return {key: torch.randn(shape, generator=generator).to(dtype) for key, shape in shapes.items()}


def some_steps(params, count=3):
    torch.manual_seed(2)
    return [random_like(params) for _ in range(count)]


def train(tx, params, steps, inplace=True, state=None):
    """The parameters and the state after `tx.step` on each of some gradients."""
    state = tx.init(params) if state is None else state
    for grads in steps:
        params, state = tx.step(params, copy(grads), state, inplace=inplace)
    return params, state


def tensors_in(state):
    return {path: x for path, x in entries_of(state).items() if torch.is_tensor(x)}


def guarded(optimizer, backend="auto"):
    guard = gradrail.skip_nonfinite(backend=backend)
    return gradrail.chain(guard, gradrail.clip_by_global_norm(9.0, backend=backend), optimizer)


def entry(state, ending):
    """The one entry of a state whose path ends so."""
    (found,) = [x for path, x in entries_of(state).items() if path.endswith(ending)]
    return found


def level(code, is_signed):
    """What the manual says that a code above 0 stands for, in units of its scale."""
    power, shift = (2, 13) if is_signed else (4, 31)
    exponent = code.bit_length() - 1
    whole, fraction = divmod(power * (exponent + code / 2**exponent - 1) - shift, 1)
    return 2**whole * (1 + fraction)


@gradrail.factory
def delay(backend="auto"):
    """Its updates are what it stored of the last gradients."""
    return gradrail.Rule(
        lambda params: {"last": params.zeros()},
        lambda grads, state: (state["last"] * 1, {"last": grads * 1}),
        backend=backend,
        fuse=True,
    )


def stored_and_loaded(values, moments, backend="auto"):
    tx = gradrail.low_precision(delay(backend), moments=moments)
    _, state = tx.update([values.clone()], tx.init([values]))
    return tx.update([torch.zeros_like(values)], state)[0][0]
