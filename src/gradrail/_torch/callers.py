"""Looks into the stack frames and closures of the libraries that call an optimizer.

None of them has a public way to say what is asked here:

- `GradScaler.step` calls neither `step` nor a hook on an overflow, so a guard could not count it.
- `ZeroRedundancyOptimizer` builds each rank's optimizer without saying that it has only a share.
- `torch.distributed.checkpoint` steps on zeros to make a state, and it calls `state_dict` alike to
  save and to load, although the two need different keys.
- Accelerate takes any call of `step` to mean that there was no overflow.

tests/interop/test_callers.py and tests/integrations/test_accelerate.py fail if one of the libraries
changes what is read here.
"""

from __future__ import annotations

import inspect
from typing import Any

_DISTRIBUTED_STATE_DICT = "torch.distributed.checkpoint.state_dict"


def _variables_of_caller(module: str, function: str) -> dict[str, Any] | None:
    """The local variables of one of torch's functions, if it has led to this call."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return None


def calling_scaler() -> tuple[Any, Any, dict[str, Any]] | None:
    """Within `GradScaler.step`: the scaler, the optimizer and the keywords for its `step`."""
    found = _variables_of_caller("torch.amp.grad_scaler", "step")
    return None if found is None else (found["self"], found["optimizer"], found["kwargs"])


def calling_zero() -> Any:
    """The `ZeroRedundancyOptimizer` that is just now building this rank's optimizer, if any."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    found = _variables_of_caller(module, "_init_local_optimizer")
    return None if found is None else found["self"]


def is_priming() -> bool:
    """Whether `torch.distributed.checkpoint` is stepping on zeros, to make a first state."""
    return _variables_of_caller(_DISTRIBUTED_STATE_DICT, "_init_optim_state") is not None


def is_for_distributed_checkpoint() -> bool:
    """Whether its `get_state_dict` is asking for an optimizer's state."""
    return _variables_of_caller(_DISTRIBUTED_STATE_DICT, "_get_optim_state_dict") is not None


def is_for_a_full_checkpoint() -> bool:
    """Whether its `set_state_dict` is asking for the keys that a full checkpoint may fill."""
    return _variables_of_caller(_DISTRIBUTED_STATE_DICT, "_load_optim_state_dict") is not None


def tell_accelerate(optimizer: Any) -> None:
    """Accelerate takes a call of `step` to mean no overflow, and would advance its schedulers."""
    step = vars(optimizer).get("step")
    if inspect.isfunction(step) and step.__module__ == "accelerate.optimizer":
        wrapper = inspect.getclosurevars(step).nonlocals.get("accelerated_optimizer")
        if wrapper is not None:
            wrapper._accelerate_step_called = False
