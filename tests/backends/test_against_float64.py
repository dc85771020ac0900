"""One suite for every backend and mode, against a float64 reference."""

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradrail
from gradrail._base import devices
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_clipped_to,
    assert_rounds_to,
    assert_same,
    by_name_too,
    copy,
    doubles,
    once,
    reference_clip,
    reference_norm,
)

# Around the vector widths, the lanes, the clamp's head, the pieces and the buckets.
EDGES = [size + step for size in (8, 16, 32, 64, 256, 4096, 8192, 131072) for step in (-1, 0, 1)]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "strided": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
EXPONENTS = {torch.float16: 3, torch.float64: 290, torch.float32: 36, torch.bfloat16: 36}
ORDERS = st.sampled_from([0.5, 1.0, 1.5, 2.0, 2.0, 2.0, 4.0, 50.0, INF])


@st.composite
def leaves(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.integers(0, 3) | st.just(1)), draw(st.sampled_from([0, 1, 2, 3, *EDGES]))
    exponent = draw(st.just(0) | st.integers(-EXPONENTS[dtype] - 3, EXPONENTS[dtype]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape, dtype=torch.float64, generator=generator) * 10.0**exponent
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](values.to(dtype))


trees = st.recursive(
    leaves() | leaves() | st.none(),
    lambda children: (
        st.lists(children, min_size=1, max_size=3)
        | st.tuples(children, children)
        | st.dictionaries(st.sampled_from("zyx"), children, min_size=1)
    ),
    max_leaves=5,
)
fractions = st.sampled_from([0.0, 1e-45, 1e-3, 0.5, 2.0])


def assert_mode_kept(tree, before, result, inplace):
    assert optree.tree_structure(result) == optree.tree_structure(tree)
    for old, new in zip(optree.tree_leaves(tree), optree.tree_leaves(result), strict=True):
        assert (new is old) == inplace
        assert (new.dtype, new.shape) == (old.dtype, old.shape)
    if not inplace:
        assert_same(tree, before)


@by_name_too
@given(inplace=st.booleans(), tree=trees, p=ORDERS, fraction=fractions)
def test_global_clip(backend, inplace, tree, p, fraction):
    before, norm = copy(tree), reference_norm(tree, p)
    limit = norm * fraction
    result, metrics = once(gradrail.clip_by_global_norm(limit, p, backend=backend), tree, inplace)
    assert_mode_kept(tree, before, result, inplace)
    assert_clipped_to(result, reference_clip(before, limit, p), 1 / (fraction or 1))
    reported = metrics["clip_by_global_norm/norm"]
    expected = torch.tensor(norm, dtype=torch.float64).to(reported.dtype)
    # The leaves go along, since their dtypes set the tolerance.
    assert_rounds_to([reported, before], [expected, before])
    if fraction > 1:
        assert_same(result, before)


@given(inplace=st.booleans(), tree=trees, p=ORDERS, fraction=fractions)
def test_leaf_clip(backend, inplace, tree, p, fraction):
    before, limit = copy(tree), reference_norm(tree, p) * fraction
    result, _ = once(gradrail.clip_by_leaf_norm(limit, p, backend=backend), tree, inplace)
    assert_mode_kept(tree, before, result, inplace)
    expected = optree.tree_map(lambda x: reference_clip(x, limit, p), before)
    assert_clipped_to(result, expected, 1 / (fraction or 1))


@given(inplace=st.booleans(), tree=trees, ratio=st.sampled_from([0.01, 0.03, 1e3]))
def test_unit_clip(backend, inplace, tree, ratio):
    def expected(leaf):
        limit = ratio * max(leaf.shape[1] ** 0.5 * 32, 1e-3)
        return torch.stack([reference_clip(row, limit) for row in leaf]) if len(leaf) else leaf

    before, params = copy(tree), optree.tree_map(lambda x: torch.full_like(x, 32), tree)
    result, _ = once(gradrail.clip_by_param_norm(ratio, backend=backend), tree, inplace, params)
    assert_mode_kept(tree, before, result, inplace)
    assert_rounds_to(result, optree.tree_map(expected, before))


@given(inplace=st.booleans(), tree=trees, low=st.floats(-4, 0), high=st.floats(0, 4))
def test_value_clip(backend, inplace, tree, low, high):
    before = copy(tree)
    expected = optree.tree_map(lambda x: doubles(x).clamp(low, high), tree)
    result, metrics = once(
        gradrail.clip_by_value(min=low, max=high, backend=backend), tree, inplace
    )
    assert_mode_kept(tree, before, result, inplace)
    assert_rounds_to(result, expected, ulps=1)
    pairs = list(zip(optree.tree_leaves(before), optree.tree_leaves(result), strict=True))
    assert all(((doubles(new) >= low) & (doubles(new) <= high)).all() for _, new in pairs)
    assert metrics["clip_by_value/clipped"] == any(not torch.equal(*pair) for pair in pairs)


@given(
    inplace=st.booleans(),
    tree=trees,
    bad=st.sampled_from([None, NAN, INF, -INF]),
    place=st.integers(0, 2**20),
    p=ORDERS,
)
def test_one_bad_entry_anywhere_is_seen(backend, inplace, tree, bad, place, p):
    filled = [leaf for leaf in optree.tree_leaves(tree) if leaf.numel()]
    spoiled = bad is not None and bool(filled)
    if spoiled:
        leaf = filled[place % len(filled)]
        leaf[place % leaf.shape[0], -(place % leaf.shape[1])] = bad
    before = copy(tree)
    clip = gradrail.clip_by_global_norm(1e-3 if spoiled else INF, p, backend=backend)
    assert_same(once(clip, copy(tree), inplace)[0], before)
    result, metrics = once(gradrail.skip_nonfinite(clip, backend=backend), tree, inplace)
    assert metrics["skip_nonfinite/skipped"] == spoiled
    assert_same(result, optree.tree_map(torch.zeros_like, before) if spoiled else before)


@given(tree=trees, p=ORDERS)
def test_both_modes_give_the_same_bits(backend, tree, p):
    tx = gradrail.clip_by_global_norm(0.37, p, backend=backend)
    if backend == "auto" and not devices.is_host(torch.device("cpu")):
        # There a clip in place takes one pass only by rounding its factor to bf16.
        tree = optree.tree_map(lambda x: x.float() if x.dtype == torch.bfloat16 else x, tree)
    assert_same(once(tx, tree, inplace=False), once(tx, tree, inplace=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [0.75, 2.0**-7, 3 * 2.0**-20])
def test_every_half_value_is_scaled_with_one_rounding(backend, dtype, factor):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite()]
    tx = gradrail.clip_by_global_norm(torch.finfo(dtype).max * factor, INF, backend=backend)
    expected = (values.double() * factor).to(dtype)
    assert_same(once(tx, values)[0], expected)
