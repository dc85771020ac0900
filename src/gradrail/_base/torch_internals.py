"""Every use of a private name of torch's. A new version of torch can break only this file."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch, _len_torch_dispatch_stack
from torch._functorch import pyfunctorch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import _disable_current_modes

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_is_jit_tracing = torch._C._is_tracing

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NO_TENSORS = (type(None), float)
TORCH_LIBRARY = torch._C.__file__

# Joins tensors into one vector, with no loop in Python.
flatten_all = torch._C._nn.flatten_dense_tensors
has_foreach = _foreach_utils._device_has_foreach_support
# Tells autograd of a write that torch did not make.
increment_versions = torch._C._increment_version
# The same for one tensor, as torch's library exports it: `bump_version(const at::Tensor&)`.
BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
negative_view = torch._neg_view
# Within it, operations go straight to their kernels, past any subclass or mode.
without_overrides = torch._C.DisableTorchFunction
# Asserts a 0-d tensor without waiting for it.
assert_later = torch._assert_async


class StandIn(Tensor):
    """A tensor that is being traced by gradrail, and so has no value yet."""


def foreach(name: str) -> Callable[..., Any]:
    """The multi-tensor version of an operation, such as `"mul_"`."""
    return getattr(torch, f"_foreach_{name}")


def has_fused(device: torch.device) -> bool:
    """Whether a device has the kernels of torch's fused optimizers."""
    return device.type in _foreach_utils._get_fused_kernels_supported_devices()


def fused(name: str) -> Callable[..., None]:
    """The kernel of one of them, such as `"adamw"`. It bumps no version counter."""
    return getattr(torch, f"_fused_{name}_")


def multiply_by_float32_(tensors: list[Tensor], factor: Tensor) -> None:
    """`_foreach_mul_` for fp16 tensors, but with a factor that is not rounded to fp16."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.empty_like(factor), factor)
    increment_versions(tensors)


def extension_hooks() -> tuple[object, ...]:
    """What the C extension calls, in the order that `meet_torch` in csrc/torch.c takes them."""
    names = "requires_grad", "_version", "is_leaf", "is_sparse", "is_neg"
    members = (getattr(torch._C.TensorBase, name) for name in names)
    return torch, increment_versions, stored_in, torch._C._from_dlpack, *members


def header_of(tensor: Tensor) -> tuple[int, int, int]:
    """The addresses of torch's own record of a tensor and of its storage, and its dispatch keys."""
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return tensor._cdata, tensor.untyped_storage()._cdata, keys


# What is going on around this call


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether vmap, grad or forward-mode differentiation may be wrapping the tensors."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Whether operations simply run, with nothing tracing or transforming them."""
    return not (is_traced() or _are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_traced() -> bool:
    """Whether operations are being recorded or faked."""
    if is_compiling() or _is_jit_tracing():
        return True
    return bool(_len_torch_dispatch_stack()) and any(
        torch._C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES
    )


def allows_custom_backward() -> bool:
    """Whether an `autograd.Function` will need no more than a backward and a rule for vmap."""
    if is_traced() or in_forward_mode():
        return False
    if not _are_functorch_transforms_active():
        return True
    levels = _functorch.get_interpreter_stack() or ()
    return all(level.key() != _functorch.TransformType.Functionalize for level in levels)


class Level:
    """The innermost `vmap` or `torch.func.grad`. Within a `with` on it, it is out of force.

    torch takes an `autograd.Function` through the levels itself, but in more time than a small
    model's whole step.

    Attributes:
        tasks: How many a vmap has, or None for a grad.
    """

    __slots__ = ("_depth", "_layer", "_records", "_was_recording", "tasks")

    def __init__(self) -> None:
        top = _functorch.peek_interpreter_stack()
        is_vmap = top.key() == _functorch.TransformType.Vmap
        self._depth = top.level()
        self._records = is_vmap or _functorch.CGradInterpreterPtr(top).prevGradMode()
        self.tasks = _functorch.CVmapInterpreterPtr(top).batchSize() if is_vmap else None

    def __enter__(self) -> None:
        self._layer = _functorch.pop_dynamic_layer_stack()
        self._was_recording = torch.is_grad_enabled()
        torch._C._set_grad_enabled(self._was_recording and self._records)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self._was_recording)
        _functorch.push_dynamic_layer_stack(self._layer)

    def unbatched(self, values: Sequence[Any]) -> list[tuple[Any, int | None]]:
        """Each value as it is outside this vmap, and its axis of tasks if it has one."""
        unwrap, depth = _functorch._unwrap_batched, self._depth
        return [(x, None) if type(x) in NO_TENSORS else unwrap(x, depth) for x in values]

    def batched(self, tensor: Tensor) -> Tensor:
        return _functorch._add_batch_dim(tensor, 0, self._depth)

    def untracked(self, values: Sequence[Any]) -> list[Any]:
        """Each value as it is outside this grad. One that comes from there is the same object."""
        unwrap, depth = _functorch._unwrap_for_grad, self._depth
        return [x if type(x) in NO_TENSORS else unwrap(x, depth) for x in values]

    def tracked(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        wrap, depth = _functorch._wrap_for_grad, self._depth
        return [x if x is None else wrap(x, depth) for x in tensors]


# An `autograd.Function` that torch does not take through the levels.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction


def apply_at_this_level(function: type[SingleLevelFunction], *args: Any) -> Any:
    """Records a node for the innermost `torch.func.grad` alone, or else for autograd."""
    was_allowed = _functorch.get_single_level_autograd_function_allowed()
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)  # type: ignore[attr-defined]
    finally:
        _functorch.set_single_level_autograd_function_allowed(was_allowed)


def without_ended_levels(tensor: Tensor) -> Tensor:
    """A tensor that has outlived a `torch.func.vjp`, as it is outside that."""
    while (inner := _functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


has_levels = _are_functorch_transforms_active
is_wrapped = _functorch.is_functorch_wrapped_tensor
# Whether the older vmap behind autograd's `is_grads_batched` has wrapped a tensor.
is_batched_by_autograd = _functorch.is_legacy_batchedtensor
within_levels = pyfunctorch.temporarily_restore_interpreter_stack


@contextlib.contextmanager
def undisturbed() -> Iterator[list[Any]]:
    """Ordinary eager mode, for making what will outlive the call.

    It takes every level, dispatch mode and inference mode out of force, and gives the levels for
    `within_levels`.
    """
    records = torch.is_grad_enabled()
    with (
        pyfunctorch.temporarily_clear_interpreter_stack() as levels,
        _disable_current_modes(),
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext(),
        torch.set_grad_enabled(records),
    ):
        yield levels


@contextlib.contextmanager
def without_saving_hooks() -> Iterator[None]:
    """Sets aside all `saved_tensors_hooks`, under which `torch.func.vjp` refuses to run."""
    autograd = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def vmap_levels() -> list[int]:
    """The depth of each enclosing vmap among the transforms, by which its tensors know it."""
    stack = _functorch.get_interpreter_stack() or ()
    return [each.level() for each in stack if each.key() == _functorch.TransformType.Vmap]


def first_task(tensor: Tensor) -> Tensor:
    """A tensor as the first task of every enclosing vmap has it, with no history."""
    axes = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            axes.append(_functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    for axis in reversed(axes):
        tensor = tensor.select(axis, 0)
    return tensor.detach()


def has_history(tensor: Tensor) -> bool:
    """Whether autograd or any enclosing `torch.func.grad` follows a tensor, also through vmap."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def needs_grad(value: object) -> bool:
    """Whether autograd would record an operation on `value`."""
    if type(value) is float or not isinstance(value, Tensor):
        return False
    return value.requires_grad and torch.is_grad_enabled()


def is_computed(tensor: Tensor) -> bool:
    """Whether autograd is following a tensor and recorded how it was made."""
    return needs_grad(tensor) and not tensor.is_leaf


# Optimizers

# Makes a `GradScaler` leave unscaling and skipping to `step`, and tell it in two attributes.
TAKES_SCALER = "_step_supports_amp_scaling"
# The optimizer's dicts of hooks, which a copy of it does not get.
HOOKS_BEFORE, HOOKS_AFTER = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
# An LR scheduler wraps a `step` that lacks the first, to set the second on the optimizer.
TELLS_SCHEDULERS, HAS_STEPPED = "_wrapped_by_lr_sched", "_opt_called"


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler would notice if torch's wrapper of `step` were left out."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(own or shared) or torch._C._autograd._profiler_enabled()


def hooks_after(optimizer: torch.optim.Optimizer) -> list[Callable[..., None]]:
    """The hooks that torch runs at the end of a step, in its order."""
    return [*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()]


def unscale_once(scaler: Any, optimizer: Any) -> tuple[Tensor | None, bool]:
    """Has a scaler unscale the gradients, unless it has done so already.

    Returns the scale that this call undid, if any, and whether a gradient overflowed.
    """
    record = scaler._per_optimizer_states[id(optimizer)]
    scale = None
    if record["stage"] is torch.amp.grad_scaler.OptState.READY:
        scaler.unscale_(optimizer)
        scale = scaler._scale
    return scale, any(found.item() for found in record["found_inf_per_device"].values())


# What kind of tensor this is


def is_fake_tensor(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor


def is_flipped(tensor: Tensor) -> bool:
    """Whether a tensor is a negative or conjugate view, whose bytes are not its values."""
    return not is_compiling() and (tensor.is_neg() or tensor.is_conj())


def is_immutable(tensor: Tensor) -> bool:
    """Whether torch forbids writing to a tensor: autograd's symbolic zeros, inference tensors."""
    if is_compiling():
        return False
    return tensor._is_zerotensor() or (
        tensor.is_inference() and not torch.is_inference_mode_enabled()
    )


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """A count of the writes to a tensor."""
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def is_flat_parameter(param: Tensor) -> bool:
    """Whether FSDP1 made this parameter by joining others."""
    return getattr(param, "_is_flat_param", False)


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 manages a parameter."""
    return getattr(param, "_fsdp_flattened", False) or is_flat_parameter(param)


def is_flat_shard(param: Any) -> bool:
    """Whether a parameter that FSDP1 manages may be only this rank's piece."""
    if is_flat_parameter(param):
        return param.numel() != param._unpadded_unsharded_size.numel()
    return param.dim() == 1


def count_stored(sparse: Tensor) -> int:
    return sparse._nnz()


def stored_in(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, in which an index may come more than once."""
    return sparse._indices(), sparse._values()


def shard_of(dtensor: Any) -> Tensor:
    """A DTensor's own local tensor. `to_local` makes a new view of it at each call."""
    return dtensor._local_tensor


# A DTensor's shape, mesh and placements. Its own properties take a Python call each.
layout_of = operator.attrgetter("shape", "_spec.mesh", "_spec.placements")


# Looking at values


def is_readable(tensor: Tensor) -> bool:
    """Whether the host could read a tensor's value, if it were willing to wait."""
    if is_compiling() or isinstance(tensor, StandIn):
        return False
    tensor = _below_grad(tensor)
    return not (_functorch.is_batchedtensor(tensor) or tensor.is_meta or is_fake(tensor))


def on_host_if_shared(tensor: Tensor) -> Any:
    """A 0-d CPU tensor as a Python number, unless it differs between the tasks of a vmap."""
    return tensor if is_batched(tensor) else tensor.item()


def of_every_task(tensor: Tensor) -> list[Any]:
    """The numbers that a 0-d CPU tensor holds for all the tasks of the enclosing vmaps."""
    if not is_wrapped(tensor):
        return [tensor.item()]
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C._DisableFuncTorch():
        return tensor.detach().reshape(-1).tolist()


def to_list(tensor: Tensor) -> Any:
    """`tolist`, which in torch 2.9 fails under `torch.func.grad`."""
    if not is_wrapped(tensor):
        return tensor.tolist()
    with torch._C._DisableFuncTorch():
        return _below_grad(tensor).tolist()


def is_batched(tensor: Tensor) -> bool:
    return _functorch.is_batchedtensor(_below_grad(tensor))


def _below_grad(tensor: Tensor) -> Tensor:
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def wait_for(condition: Tensor, refusal: str) -> Any:
    """Reads a flag or a vector of them on the host, or raises with `refusal` where nobody can."""
    if is_compiling():
        torch._dynamo.graph_break(msg=refusal)  # under fullgraph=True, an error with that reason
    elif not is_readable(condition):
        raise RuntimeError(refusal)
    return to_list(condition)


def require(
    condition: bool | Tensor,
    message: str,
    error: Callable[[str], Exception] = ValueError,
    *,
    waits: bool = False,
) -> None:
    """Raises `error(message)` unless `condition` holds, without making the host wait for a device.

    Where the condition is not known yet, it is asserted asynchronously, unless it `waits`.
    """
    if waits and isinstance(condition, Tensor) and is_readable(condition):
        condition = bool(condition)
    if not isinstance(condition, Tensor):
        if not condition:
            raise error(message)
    elif is_compiling() or isinstance(condition, StandIn):
        torch._assert_async(condition, message)
    else:
        readable = condition.is_cpu and is_readable(condition)
        # vmap has no rule for the assert, so it is made on all the tasks at once.
        while _functorch.is_functorch_wrapped_tensor(condition):
            condition = _functorch.get_unwrapped(condition)
        try:
            torch._assert_async(condition.all(), message)
        except NotImplementedError:  # as on MPS with an older torch, where the host must wait
            require(bool(condition.all()), message, error)
        except RuntimeError:
            if readable:
                raise error(message) from None
            raise
