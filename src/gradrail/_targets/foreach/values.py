"""The single values of one step as torch operations, of which each on a device is a launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import devices
from gradrail._base.devices import CPU
from gradrail._base.numbers import Flag, constants
from gradrail._base.torch_internals import assert_later, base_of, foreach
from gradrail._program.entries import Single
from gradrail._program.known import Known
from gradrail._program.tape import Call
from gradrail._targets.device_kernel import DeviceKernel


class Copies:
    """A device's copies of values that the host knows, which are kept while those stay the same."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[int, tuple[Any, Tensor]] = {}

    def of(self, index: int, value: Tensor) -> Tensor:
        numbers = value.reshape(-1).tolist()
        # A graph would outlive a kept copy, and one made for a graph holds nothing until a replay.
        if devices.is_capturing(self._device):
            return self._made(numbers, value)
        if index not in self._kept or self._kept[index][0] != numbers:
            with torch.inference_mode(False):
                self._kept[index] = numbers, self._made(numbers, value)
        return self._kept[index][1]

    def _made(self, numbers: list[Any], like: Tensor) -> Tensor:
        if len(numbers) == 1:
            return torch.full(like.shape, numbers[0], dtype=like.dtype, device=self._device)
        return constants(numbers, self._device).to(like.dtype).reshape(like.shape)


class Values:
    """Each value is on the host for as long as it depends on nothing that is on the device.

    Attributes:
        are_possible: Whether the requirements that the host can check hold.
    """

    def __init__(
        self,
        kernel: DeviceKernel,
        known: dict[int, Tensor],
        on_host: Known,
        copies: Copies,
        fields: list[Tensor],
        inputs: list[Any],
        may_read: bool,
    ) -> None:
        program = self._program = kernel.program
        self._kernel = kernel
        self._copies = copies
        self._may_read = may_read
        self._on_host = dict(known)
        self._on_device = dict(zip((x.old for x in program.fields.values()), fields, strict=True))
        for index, given in zip(program.inputs, inputs, strict=True):
            if index in program.on_device:
                self._on_device[index] = given
            else:
                dtype = program.tape.examples[index].dtype
                self._on_host[index] = torch.as_tensor(given, dtype=dtype, device=CPU)
        self._held = set(map(id, self._on_device.values()))  # whatever this step has not made
        self.are_possible = on_host.extend(self._on_host)
        self.converted: dict[Any, Tensor] = {}

    def tensor(self, index: int) -> Tensor:
        """A value on the device."""
        if index not in self._on_device:
            self._on_device[index] = self._copies.of(index, self._on_host[index])
            self._held.add(id(self._on_device[index]))
        return self._on_device[index]

    def number(self, index: int) -> Any:
        """A single value as a Python number, or None if the host would have to wait for it."""
        value = self._on_host.get(index, self._on_device.get(index) if self._may_read else None)
        return None if value is None else value.reshape(()).tolist()

    def is_one(self, single: Single) -> bool:
        """Whether a factor is known to change nothing."""
        if single.per == "tree":
            return self.number(single.value) == 1
        return self._may_read and bool((self.tensor(single.value) == 1).all())

    def flag(self, condition: int | None) -> Flag:
        if condition is None:
            return True
        number = self.number(condition)
        return self.tensor(condition) if number is None else bool(number)

    def set(self, indices: list[int], tensors: list[Tensor]) -> None:
        self._on_device.update(zip(indices, tensors, strict=True))

    def make(self, call: Call, source: int | None) -> bool:
        """Makes a call. It gives False for a requirement that is seen to fail, as on the CPU.

        Args:
            source: As `copied_by` gives it.
        """
        if call.function is assert_later:
            return self._require(call)
        if source is None:
            self.set(call.results, call.on(self.tensor, self._program.device))
        else:
            self.set(call.results, [self.tensor(source)])
        return True

    def _require(self, call: Call) -> bool:
        holds, applies = self.tensor(call.inputs()[0]), self.flag(call.condition)
        if applies is False:
            return True
        try:
            assert_later(holds if applies is True else holds | ~applies, *call.args[1:])
        except RuntimeError:
            if not holds.is_cpu:
                raise
            return False
        return True

    def next_fields(self, overwrites: bool) -> list[Tensor]:
        olds = [self._on_device[field.old] for field in self._kernel.changed]
        news = []
        for field, old in zip(self._kernel.changed, olds, strict=True):
            new, keep = self.tensor(field.new or 0), self.flag(field.condition)
            new = torch.where(keep, new, old) if isinstance(keep, Tensor) else new if keep else old
            news.append(new.clone() if id(new) in self._held or base_of(new) is not new else new)
            self._held.add(id(news[-1]))
        for dtype in dict.fromkeys(old.dtype for old in olds) if overwrites else ():
            foreach("copy_")(*([x for x in own if x.dtype == dtype] for own in (olds, news)))
        return news

    def exports(self) -> tuple[Any, ...]:
        return tuple(
            self._on_host[index].tolist() if index in self._on_host else self._on_device[index]
            for index in self._program.exports
        )


def copied_by(call: Call, kernel: DeviceKernel) -> int | None:
    """The value that a call gives a mere copy of, if it does."""
    steps = kernel.translation.of(call)
    if not (steps and steps[0].operation == "copy" and call.inputs()):
        return None
    source, result = (kernel.program.tape.examples[i] for i in (call.inputs()[0], *call.results))
    is_alike = (source.dtype, source.shape) == (result.dtype, result.shape)
    return call.inputs()[0] if is_alike else None
