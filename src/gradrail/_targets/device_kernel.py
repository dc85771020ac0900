"""What the two ways to run a program on a device share. Neither reads a value that is there."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base.interrupts import uninterrupted
from gradrail._base.torch_internals import undisturbed
from gradrail._base.trees import State, Tree
from gradrail._program.classes import classify
from gradrail._program.entries import LeafSet
from gradrail._program.known import Known, constants_for
from gradrail._program.passes import Pass, schedule
from gradrail._program.program import Program, Reduction, UnfitError
from gradrail._program.state_map import StateMap
from gradrail._program.steps import TYPES, Translation
from gradrail._program.tape import Call, Ref, mapped

_FORM = operator.attrgetter("dtype", "shape")
_PLACE = operator.attrgetter("device", "requires_grad")


class Taken(NamedTuple):
    """A step that has been sent to the device.

    Attributes:
        fields: The next tensor for each field that changes, unless the old ones were overwritten.
        exports: A number for each export that the host knows, and a tensor for each other.
    """

    fields: list[Tensor]
    exports: tuple[Any, ...]


class DeviceKernel(ABC):
    """A program, ready for a device. It is run as the CPU's `Kernel` is.

    Attributes:
        known: The values that change only with the leaves' sizes, or with which are None.
        changed: The fields that a step may change.
    """

    def __init__(self, program: Program, leaves: LeafSet, params_are_constant: bool) -> None:
        self.program = program
        self.routed = leaves
        self.params_are_constant = params_are_constant
        program.tape.calls = [_with_constants(call, program) for call in program.tape.calls]
        self.translation = Translation(program)
        self.steps = schedule(program, self.translation.may_fail)
        self.passes = sum(isinstance(step, Pass) for step in self.steps)
        self.written = program.written()
        self.classes = classify(program, self.steps, leaves)
        for call in [step for step in self.steps if isinstance(step, Call)]:
            self.translation.of(call)  # which may add constants
        given = [*program.constants.values(), program.present.index, program.sizes.index]
        if not all(program.tape.examples[index].is_cpu for index in given):
            raise UnfitError("it makes a tensor on a device that it names")
        self.known = Known(self.steps, given)

        fields = list(program.fields.values())
        self.changed = [field for field in fields if field.new is not None]
        self._state = StateMap(
            program.containers, list(program.fields), [x.path for x in self.changed]
        )
        self._forms = [_FORM(program.tape.examples[field.old]) for field in fields]
        for field, (dtype, _) in zip(fields, self._forms, strict=True):
            if dtype not in TYPES:
                raise UnfitError(f"the state's {field.path[-1]!r} is {dtype}")

    def run(
        self,
        trees: list[Tree],
        state: State,
        inputs: list[Any],
        overwrites: bool,
        receipt: list[Any],
    ) -> Any:
        """As the CPU's `Kernel.run`."""
        with uninterrupted():
            receipt.append(self._run(trees, state, inputs, overwrites))
        return receipt[-1]

    def _run(self, trees: list[Tree], state: State, inputs: list[Any], overwrites: bool) -> Any:
        containers = self._state.containers_of(state)
        try:
            fields = self._state.fields_in(containers or [])
        except LookupError:
            return False
        if not self._may_read(fields) or (overwrites and any(map(Tensor.is_inference, fields))):
            return None
        if containers is None or list(map(_FORM, fields)) != self._forms:
            return False
        taken = self._take(trees, fields, inputs, overwrites)
        if not isinstance(taken, Taken):
            return taken
        following = state if overwrites else self._state.with_entries(containers, taken.fields)
        return following, taken.exports

    def is_on_the_host(self, index: int) -> bool:
        """As that of the CPU's `Kernel`."""
        return index in self.known.indices

    def _may_read(self, fields: list[Any]) -> bool:
        return (
            set(map(type, fields)) <= {Tensor}
            and set(map(_PLACE, fields)) <= {(self.program.device, False)}
            and all(map(Tensor.is_contiguous, fields))
        )

    @abstractmethod
    def _take(
        self, trees: list[Tree], fields: list[Tensor], inputs: list[Any], overwrites: bool
    ) -> Any:
        """A `Taken`, or else what `run` is to return for a step that is not."""

    @undisturbed()
    def known_values(self, sizes: Sequence[int]) -> tuple[dict[int, Tensor], bool]:
        """Those for some sizes, and whether the program can do without the leaves that have -1."""
        values = constants_for(self.program, sizes)
        return values, self.known.extend(values)


def _with_constants(call: Call, program: Program) -> Call:
    """The call with its plain tensors on the tape, from where they can be sent to the device."""
    if isinstance(call.function, Reduction):
        program.index_of(call.function.p)
        return call
    args, kwargs = mapped(
        lambda x: Ref(program.index_of(x)) if isinstance(x, Tensor) else x, (call.args, call.kwargs)
    )
    return call._replace(args=args, kwargs=kwargs)
