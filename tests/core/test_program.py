"""A program can be printed and verified."""

import pytest
import torch

import gradrail
from gradrail._program.entries import Single
from gradrail._program.program import UPDATES, Field, Program, Reduction, Store
from gradrail._program.verifier import faults


@gradrail.factory
def centre():
    def apply(grads, state):
        mean = grads.mean()
        grads.keep_if_(mean < 9)
        return grads - mean, {"mean": mean}

    return gradrail.Rule(lambda params: {"mean": 0.0}, apply, fuse=True)


def test_the_report_has_the_program_pass_by_pass():
    tx = gradrail.masked(centre(), [True, True, False, True])
    text = gradrail.backend_report([torch.ones(2) for _ in range(4)], tx)["program"]
    first, second = text.split("pass 1:\n")[1].split("pass 2:\n")
    assert first.startswith("    e1 = updates\n    v5 = sum(e1) per tree for leaves 0-1 3\n")
    assert "v7 = lt(v6, 9)\n" in first
    assert second.splitlines()[-3:] == [
        "    params <- e5 for leaves 2",
        "    params <- e5 for leaves 0-1 3 if v7",
        "inner/selected/centre/mean <- v10",
    ]


def test_each_fused_part_has_a_text_of_its_own():
    assert (
        gradrail.backend_report([torch.ones(2, 2)], gradrail.muon())["program"].count("pass 1") == 2
    )


def an_unknown_value(program):
    flag = program.tape.new_value(torch.tensor(True))
    program.stores.append(Store(UPDATES, 1, program.graph.zero, flag.index))


def two_writes(program):
    program.stores += [Store(UPDATES, 3, program.graph.zero, None)] * 2


def an_operand_too_few(program):
    program.stores.append(Store(UPDATES, 1, program.graph.entry("add", program.load(0)), None))


def a_vector_for_the_tree(program):
    entry = program.graph.entry("mul", program.load(UPDATES), Single(program.sizes.index))
    program.stores.append(Store(UPDATES, 1, entry, None))


def a_third_leaf(program):
    program.exports = [program.reduce(Reduction("sum", "tree", 4, program.load(UPDATES)))[0].index]


def a_reshaped_field(program):
    old = program.tape.new_value(torch.tensor(0.0))
    program.fields["norm",] = Field(("norm",), old.index, program.sizes.index)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (an_unknown_value, "the value 2 is used before it is computed"),
        (two_writes, "it writes updates twice for some leaves"),
        (an_operand_too_few, "add has 1 operands"),
        (a_vector_for_the_tree, "mul has an operand of shape (2,) per tree"),
        (a_third_leaf, "it names a leaf that the tree lacks"),
        (a_reshaped_field, "norm changes its dtype or its shape"),
    ],
)
def test_the_verifier_names_what_is_malformed(spoil, fault):
    program = Program([torch.float32] * 2)
    spoil(program)
    assert list(faults(program)) == [fault]
