import itertools

import pytest

from tests.covering import covering


@pytest.mark.parametrize("lengths", [(20,), (20, 3), (20, 4, 2), (5, 4, 3, 2)])
def test_each_pair_and_each_route_is_kept(lengths):
    cases = list(itertools.product(*map(range, lengths)))
    kept = [cases[index] for index in covering(cases, seed=0)]
    axes = range(len(lengths))
    for some in [[0], axes[1:], *itertools.combinations(axes, 2)]:
        ours, all_ = ({tuple(x[axis] for axis in some) for x in own} for own in (kept, cases))
        assert ours == all_
    assert (len(kept) < len(cases)) == (len(lengths) > 2)
