"""A program that writes only to new tensors, as a function from one list to another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gradrail._base.torch_internals import undisturbed
from gradrail._derivative import flow
from gradrail._derivative.flow import Sources
from gradrail._derivative.layout import MOST_PATTERNS, Layout, Port, Ports
from gradrail._derivative.reverse import Reversal
from gradrail._program.entries import LeafSet, members
from gradrail._program.program import Program, Store, UnfitError
from gradrail._targets.native.assembler import Kernel
from gradrail._targets.staging import Staging


class Function:
    """Slot 0 is among its inputs, and says which leaves are present and how they are shaped.

    Args:
        routed: The leaves that take part.
        models: For an output slot, the input slot whose order in memory it keeps, if not slot 0.

    Attributes:
        written: The leaves of each output slot.
        dtypes: The dtype of each leaf in each output slot, or None where it has none.
        differentiable: The places of the inputs that a derivative can reach.
        numbers: The inputs that are Python floats.
        passed_on: For an output that is simply one of the inputs, the position of that.
        read: The inputs whose entries it uses.
        borrowed: The inputs that their owner may overwrite once the function has returned.
    """

    def __init__(
        self,
        program: Program,
        routed: LeafSet,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        models: dict[int, int] | None = None,
    ) -> None:
        self.program = program
        self.routed = routed
        self.inputs = Layout(inputs, program.count)
        self.outputs = Layout(outputs, program.count)
        self.passed_on: dict[int, int] = {}
        self.borrowed: Ports = 0
        self.reads_slot_0 = program.dtypes[0][0] is not None
        self.read: Ports = sum(
            1 << position
            for position, port in enumerate(inputs)
            if port.number is not None and (self.reads_slot_0 or port != Port(True, 0))
        )
        program.inputs = list(self.inputs.values.values())
        program.exports = list(self.outputs.values.values())
        self.nodes = flow.in_order(program)
        self.written = dict.fromkeys(self.outputs.slots, 0)
        for store in program.stores:
            self.written[store.slot] |= store.leaves
        self._models = models or {}
        self.dtypes = {
            slot: [x if own >> i & 1 else None for i, x in enumerate(program.dtypes[slot])]
            for slot, own in self.written.items()
        }
        examples = program.tape.examples
        self._vectors = [place for place, i in self.inputs.values.items() if examples[i].dim()]
        shapes = {place: examples[i].shape for place, i in self.outputs.values.items()}
        self._shaped = {place: shape for place, shape in shapes.items() if shape}
        self._slopes = Sources(program, self.nodes, inputs, for_slopes=True)
        self._reads = Sources(program, self.nodes, inputs, for_slopes=False)
        self.numbers: Ports = sum(port.is_a_float << k for k, port in enumerate(inputs))
        with_slopes = functools.reduce(operator.or_, map(self._slopes.of_output, outputs), 0)
        self.differentiable = self.inputs.places(with_slopes & ~self.numbers)
        self.reached = functools.lru_cache(MOST_PATTERNS)(self._reached)
        self.derivative = functools.lru_cache(MOST_PATTERNS)(self._derivative)

    def _reached(self, inputs: Ports, by_slopes: bool) -> Ports:
        """The outputs that depend on some inputs: at all, or so that they have a derivative."""
        sources = self._slopes if by_slopes else self._reads
        ports = enumerate(self.outputs.ports)
        return sum(1 << position for position, port in ports if sources.of_output(port) & inputs)

    @undisturbed()
    def _derivative(self, followed: Ports, given: Ports) -> Function:
        """The backward pass, for the derivatives by some outputs and by some inputs.

        Its inputs are this one's, and then the derivatives by this one's outputs. Its outputs are
        laid out as this one's inputs.
        """
        reversal = Reversal(self.program, lambda node: self._slopes.of(node) & followed)
        program = reversal.program
        inputs = list(self.inputs.ports)
        connected = 0
        for position, port in enumerate(self.outputs.ports):
            inputs.append(reversal.seed(port) if given >> position & 1 else Port(port.is_slot))
            connected |= self._slopes.of_output(port) if given >> position & 1 else 0
        reversal.sweep(self.nodes)

        loaded = flow.loaded(self.program, self.nodes)
        outputs = [Port(port.is_slot) for port in self.inputs.ports]
        passed_on = {}
        for position in members(followed & connected):
            is_slot, index = inputs[position].is_slot, inputs[position].number or 0
            if not is_slot:
                outputs[position] = Port(False, reversal.by_value(index))
                program.exports.append(outputs[position].number or 0)  # for `_pruned` to see
                continue
            entry = reversal.by_slot(index, loaded[index])
            if entry.operation == "load" and self._are_alike(entry.detail, index, loaded[index]):
                passed_on[position] = inputs.index(Port(True, entry.detail))
            else:
                slot = program.new_slot(program.dtypes[index])
                outputs[position] = Port(True, slot)
                program.stores.append(Store(slot, loaded[index], entry, None))
        derivative = Function(program, self.routed, _pruned(program, inputs, outputs), outputs)
        derivative.passed_on = passed_on
        return derivative

    def _are_alike(self, output: int, slot: int, leaves: LeafSet) -> bool:
        dtypes = self.program.dtypes
        return self.written.get(output) == leaves and dtypes[output] == dtypes[slot]

    @functools.cached_property
    @undisturbed()
    def kernel(self) -> Kernel | UnfitError:
        try:
            return Kernel(self.program, self.routed, False)
        except UnfitError as error:
            return error.with_traceback(None)

    def in_kernel(self, inputs: Sequence[Any], tasks: int | None) -> Any:
        """The outputs, with no history; or False for inputs of other forms; or else None.

        Args:
            tasks: How many there are along axis 0 of every tensor, if they have such an axis.
        """
        kernel = self.kernel
        if isinstance(kernel, UnfitError):
            return None
        lists: list[Any] = [None] * len(self.program.dtypes)
        for slot, span in self.inputs.slots.items():
            lists[slot] = inputs[span]
        outputs: list[Any] = [None] * self.outputs.length
        try:
            for slot, span in self.outputs.slots.items():
                outputs[span] = lists[slot] = self._new_tensors(slot, lists, tasks is not None)
        except RuntimeError:  # as for a sparse leaf
            return None
        if self._vectors:
            inputs = list(inputs)
            for place in self._vectors:
                inputs[place] = inputs[place].contiguous()
        values = [inputs[place] for place in self.inputs.values]
        exports = kernel.evaluate(lists, values, tasks)
        if type(exports) is list:
            staging = Staging(lists, exports, self.program, kernel.written, tasks is not None)
            if not staging.is_possible:
                return None
            exports = kernel.evaluate(staging.lists, values, tasks)
            if type(exports) is tuple:
                staging.copy_back()
        if type(exports) is not tuple:
            return False if exports is False else None
        for place, tensor in zip(self.outputs.values, exports, strict=True):
            outputs[place] = tensor
        for place, shape in self._shaped.items():
            if tasks is not None or len(shape) > 1:
                whole = shape if tasks is None else (tasks, *shape)
                outputs[place] = outputs[place].view(whole).detach()
        return outputs

    def _new_tensors(self, slot: int, lists: list[Any], has_tasks: bool) -> list[Any]:
        make = _empty_by_task if has_tasks else torch.empty_like
        pairs = zip(lists[self._models.get(slot, 0)], self.dtypes[slot], strict=True)
        return [
            None if like is None else dtype and make(like, dtype=dtype) for like, dtype in pairs
        ]


_empty_by_task = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


def _pruned(program: Program, inputs: list[Port], outputs: list[Port]) -> list[Port]:
    """The inputs without those that nothing reads, which then need not be saved."""
    sources = Sources(program, flow.in_order(program), inputs, for_slopes=False)
    read = 0
    for port in outputs:
        read |= sources.of_output(port)
    first = inputs.index(Port(True, 0))
    if not read >> first & 1:  # then any tensor of each leaf's shape will do
        program.dtypes[0] = [None] * program.count
    read |= 1 << first
    return [port if read >> k & 1 else Port(port.is_slot) for k, port in enumerate(inputs)]
