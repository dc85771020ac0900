"""An edit to `optimizer.state` has the effect that it has in torch."""

import collections

import pytest
import torch

import gradrail
from tests.optim.twins import advance, assert_twins, every_class, outcome, parameters, params_of
from tests.support import assert_same, copy


def moments(entries):
    """The keys of the entries with a row for each of the first parameter's."""
    return [key for key, entry in entries.items() if entry.shape[:1] == (5,)]


def zeroed(optimizer, param, kept):
    for entry in optimizer.state[param].values():
        entry.zero_()


def zeroed_through_a_reference(optimizer, param, kept):
    for entry in kept["tensors"]:
        entry.zero_()


def replaced_through_a_reference(optimizer, param, kept):
    kept["dict"].update({key: entry * 2 for key, entry in kept["dict"].items()})


def replaced_by_a_dict_that_is_edited_later(optimizer, param, kept):
    own = optimizer.state[param] = {key: x.clone() for key, x in optimizer.state[param].items()}
    tensor = own[moments(own)[0]]
    advance(optimizer, range(2))
    tensor.mul_(0.5)
    advance(optimizer, range(2))
    own[moments(own)[0]] = tensor * 0.5


def edited_after_a_group_was_added(optimizer, param, kept):
    optimizer.add_param_group({"params": parameters()[:1], "lr": 0.01})
    advance(optimizer, range(2))
    zeroed_through_a_reference(optimizer, param, kept)


def deleted(optimizer, param, kept):
    del optimizer.state[param]


def emptied(optimizer, param, kept):
    kept["dict"].clear()


def cleared(optimizer, param, kept):
    optimizer.state.clear()


def assigned(optimizer, param, kept):
    optimizer.state = collections.defaultdict(dict)


def pruned_in_place(optimizer, param, kept):
    rows = torch.tensor([True, False, True, True, False])
    param.grad = None
    param.data = param.data[rows]
    for key in moments(optimizer.state[param]):
        optimizer.state[param][key] = optimizer.state[param][key][rows]


def grown_as_a_new_parameter(optimizer, param, kept):
    """As Gaussian splatting does."""
    entries = optimizer.state.get(param)
    for key in moments(entries):
        entries[key] = torch.cat([entries[key], torch.zeros_like(entries[key][:2])])
    del optimizer.state[param]
    new = torch.nn.Parameter(torch.cat([param, param[:2]]))
    optimizer.param_groups[0]["params"][0] = new
    optimizer.state[new] = entries


def taken_out_for_a_while(optimizer, param, kept):
    optimizer.param_groups[0]["params"].pop(0)
    advance(optimizer, range(2))
    optimizer.param_groups[0]["params"].insert(0, param)


def annotated(optimizer, param, kept):
    optimizer.state[param]["note"] = param.detach().clone()
    optimizer.state["epoch"] = 3
    advance(optimizer, range(2))
    optimizer.load_state_dict(copy(optimizer.state_dict()))
    assert optimizer.state["epoch"] == 3


EDITS = [
    zeroed,
    zeroed_through_a_reference,
    replaced_through_a_reference,
    replaced_by_a_dict_that_is_edited_later,
    edited_after_a_group_was_added,
    deleted,
    emptied,
    cleared,
    assigned,
    pruned_in_place,
    grown_as_a_new_parameter,
    taken_out_for_a_while,
    annotated,
]


@every_class
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_mid_run(name, options, edit):
    def program(kind):
        params = parameters()
        optimizer = kind(params, **options)
        kept = {"dict": optimizer.state[params[0]]}
        advance(optimizer, range(2))
        kept["tensors"] = list(kept["dict"].values())
        advance(optimizer, range(2, 4))
        edit(optimizer, params[0], kept)
        advance(optimizer, range(4, 7))
        return outcome(optimizer)

    assert_twins(program, name)


@every_class
def test_a_parameter_has_no_entries_before_its_first_step(name, options):
    def program(kind):
        params = parameters()
        params[0].requires_grad_(False)
        optimizer = kind(params, **options)
        found = [len(optimizer.state), copy(optimizer.state_dict()["state"])]
        for step in range(4):
            params[0].requires_grad_(step == 3)
            advance(optimizer, [step])
            found += [len(optimizer.state), copy(optimizer.state_dict()["state"])]
        return found

    assert_twins(program, name)


def test_a_state_may_be_written_before_the_first_step():
    def program(kind):
        optimizer = kind(parameters(), 0.1, momentum=0.5, dampening=0.5)
        first, _, third, _ = params_of(optimizer)
        optimizer.state[first]["momentum_buffer"] = torch.ones_like(first)
        advance(optimizer, range(2))
        optimizer.state[third]["momentum_buffer"] = None
        advance(optimizer, range(2))
        return outcome(optimizer)

    assert_twins(program, "SGD")


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda x: x.update(exp_avg=x["exp_avg"][:2]), ValueError, r"'exp_avg' of parameter 2 is"),
        (lambda x: x.update(step=torch.ones(2)), ValueError, r"'step' of parameter 2 is"),
        (lambda x: x.pop("exp_avg_sq"), KeyError, "parameter 2 lacks 'exp_avg_sq'"),
    ],
)
def test_an_entry_that_does_not_fit_is_an_error_until_it_is_mended(edit, error, message):
    def program(kind):
        params = parameters()
        optimizer = kind(params)
        advance(optimizer, range(2))
        if isinstance(optimizer, gradrail.Optimizer):
            entries, before = dict(optimizer.state[params[2]]), copy(params)
            edit(optimizer.state[params[2]])
            for _ in range(2):
                with pytest.raises(error, match=message):
                    advance(optimizer, [2])
            assert_same(params, before)
            optimizer.state[params[2]].update(entries)
        advance(optimizer, range(2, 4))
        return outcome(optimizer)

    assert_twins(program, "AdamW")


def test_a_parameter_that_changes_shape_without_its_state_is_an_error():
    params = parameters()
    optimizer = gradrail.optim.Adam(params)
    advance(optimizer, range(2))
    params[0].grad, params[0].data = None, params[0].data[:2].clone()
    with pytest.raises(ValueError, match="'exp_avg' of parameter 0 is"):
        advance(optimizer, [2])


def test_the_guards_counts_outlive_every_entry():
    params = parameters()
    optimizer = gradrail.optim.AdamW(params, skip_nonfinite=True)
    advance(optimizer, [torch.nan, 1])
    for param in params:
        optimizer.state.pop(param, None)
    advance(optimizer, [2])
    assert optimizer.metrics()["skip_nonfinite/skipped_steps"] == 1
    assert optimizer.state[params[0]]["step"] == 1


@every_class
def test_a_parameter_that_before_freezes_has_no_entries(name, options):
    params = parameters()
    before = gradrail.freeze([True, False, False, False])
    optimizer = getattr(gradrail.optim, name)(params, **options, before=before)
    advance(optimizer, range(3))
    optimizer.load_state_dict(optimizer.state_dict())
    advance(optimizer, range(3))
    assert set(optimizer.state) == set(params[1:])
    assert_same(params[0], parameters()[0])
