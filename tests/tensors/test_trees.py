import collections
import sys

import optree
import pytest
import torch

import gradrail
from tests.support import INF, assert_close, assert_rounds_to, once, tensor

Point = collections.namedtuple("Point", "y x")


@optree.dataclasses.dataclass(namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"])
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: {"z": a, "a": b},
        lambda a, b: collections.OrderedDict(z=a, a=b),
        lambda a, b: collections.defaultdict(list, z=a, a=b),
        lambda a, b: collections.deque([a, None, b]),
        lambda a, b: ({2: [a], "mixed": ()}, b),
        Point,
        Layer,
    ],
)
def test_containers_and_their_order_come_back_as_given(backend, inplace, build):
    tx = gradrail.clip_by_global_norm(2.5, backend=backend)
    result, _ = once(tx, build(tensor([3.0]), tensor([4.0])), inplace)
    assert repr(result) == repr(build(tensor([1.5]), tensor([2.0])))


@pytest.mark.parametrize("tree", [None, [], {}, {"a": None, "b": [None]}])
def test_a_tree_without_tensors_has_norm_zero(backend, inplace, tree):
    result, metrics = once(gradrail.clip_by_global_norm(1.0, backend=backend), tree, inplace)
    assert result == tree
    assert metrics["clip_by_global_norm/norm"] == gradrail.global_norm(tree) == 0


def test_an_empty_leaf_has_no_say_in_the_maximum(backend, inplace):
    grads = [torch.zeros(0, 3), tensor([3.0, 4.0])]
    result, metrics = once(gradrail.clip_by_global_norm(1.0, INF, backend=backend), grads, inplace)
    assert metrics["clip_by_global_norm/norm"] == 4
    assert_close(result, [torch.zeros(0, 3), tensor([0.75, 1.0])])


def coo():
    return torch.sparse_coo_tensor([[0, 0, 1]], [1.5, 1.5, 4.0], (3,))


@pytest.mark.parametrize(
    "make",
    [
        coo,
        *(
            lambda k=k: tensor([[3.0, 4.0, 0.0]]).to_sparse(layout=k)
            for k in (torch.sparse_csr, torch.sparse_csc)
        ),
    ],
)
@pytest.mark.parametrize(
    ("tx", "expected"),
    [(gradrail.clip_by_global_norm(1.0), [0.6, 0.8, 0]), (gradrail.clip_by_value(2.0), [2, 2, 0])],
)
def test_a_sparse_leaf_is_clipped_by_its_entries(inplace, make, tx, expected):
    grad = make()
    result, _ = once(tx, grad, inplace)
    assert (result is grad) == inplace
    assert result.layout == grad.layout
    assert_rounds_to(result.to_dense().flatten(), tensor(expected))


def test_clipping_a_sparse_leaf_leaves_the_memory_that_it_borrowed():
    values = tensor([3.0, 4.0])
    grad = torch.sparse_coo_tensor([[0, 1]], values, (2,), is_coalesced=True)
    once(gradrail.clip_by_global_norm(1.0), grad)
    assert values.tolist() == [3, 4]
    assert_rounds_to(grad, tensor([0.6, 0.8]))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.tensor([3 + 4j]).conj(), torch.tensor([0.6 - 0.8j])),
        (lambda: torch.tensor([3j, 4j]).conj().imag, tensor([-0.6, -0.8])),
        (lambda: torch._neg_view(tensor([3.0, 4.0])), tensor([-0.6, -0.8])),
    ],
)
def test_views_whose_bytes_are_not_their_values(inplace, make, expected):
    assert_rounds_to(once(gradrail.clip_by_global_norm(1.0), make(), inplace)[0], expected)
    assert_rounds_to(
        once(gradrail.clip_by_value(min=-99, max=99), make(), inplace)[0], 5 * expected
    )


def test_the_work_is_linear_in_the_leaves(backend):
    def calls(count):
        grads, total = list(torch.ones(count, 1)), [0]

        def tally(*_):
            total[0] += 1

        sys.setprofile(tally)
        try:
            _, metrics = once(gradrail.clip_by_global_norm(1.0, backend=backend), grads)
        finally:
            sys.setprofile(None)
        assert metrics["clip_by_global_norm/norm"].item() == pytest.approx(count**0.5)
        assert grads[-1].item() == pytest.approx(count**-0.5)
        return total[0]

    assert calls(6000) <= 20.2 * calls(300)


@pytest.mark.parametrize("leaf", [torch.arange(2), torch.ones(2, dtype=torch.bool), 1.5, "text"])
def test_a_leaf_that_is_no_gradient_is_named_before_any_write(backend, leaf):
    grads = {"a": tensor([3.0, 4.0]), "encoder": {"steps": leaf}}
    with pytest.raises(TypeError, match=r"updates\['encoder'\]\['steps'\] is .*None for this leaf"):
        once(gradrail.clip_by_global_norm(1.0, backend=backend), grads)
    assert grads["a"].tolist() == [3, 4]


def test_a_tree_that_holds_itself_or_is_too_deep_is_refused():
    loop, deep = [], tensor([1.0])
    loop.extend([loop, loop])
    for _ in range(1100):
        deep = [deep]
    tx = gradrail.clip_by_global_norm(1.0)
    for tree in (loop, deep):
        for call in (tx.init, gradrail.global_norm, lambda t: tx.update(t, tx.init([]))):
            with pytest.raises(ValueError, match="contains itself or is nested too deeply"):
                call(tree)


def test_the_norm_is_float32_unless_a_leaf_is_float64():
    half, double = tensor([3.0], torch.float16), tensor([4.0], torch.float64)
    assert_close(gradrail.global_norm([half]), tensor(3.0))
    assert_close(gradrail.global_norm([half, double]), tensor(5.0, torch.float64))
    assert_close(gradrail.global_norm([half, double], "inf"), tensor(4.0, torch.float64))


def test_nonfinite_leaves_lists_only_the_bad_paths():
    tree = {
        "a": tensor([3e38, 3e38]),
        "b": [None, tensor([INF]).to_sparse()],
        "c": tensor(torch.nan),
    }
    assert gradrail.nonfinite_leaves(tree) == ["['b'][1]", "['c']"]
    assert gradrail.nonfinite_leaves([]) == []
