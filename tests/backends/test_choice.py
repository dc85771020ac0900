import pytest
import torch

import gradrail
from tests.support import DTYPES, Operations, copy, once, tensor


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "sparse": tensor([3.0, 4.0]).to_sparse(),
    "subclass": tensor([3.0, 4.0]).as_subclass(Tagged),
    "complex": torch.tensor([3 + 4j]),
    "negative view": torch.tensor([3j, 4j]).conj().imag,
    "meta": torch.ones(2, device="meta"),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_forcing_native_on_a_leaf_it_cannot_serve_names_the_leaf(kind):
    grads = {"a": tensor([3.0, 4.0]), "b": UNUSUAL[kind]}
    with pytest.raises(RuntimeError, match=r"'native' cannot serve updates\['b'\].*'auto'"):
        once(gradrail.clip_by_global_norm(1.0, backend="native"), grads)
    assert grads["a"].tolist() == [3, 4]


@pytest.mark.parametrize("backend", ["native", "foreach"])
def test_forcing_a_backend_under_vmap_is_refused(backend):
    tx = gradrail.clip_by_global_norm(1.0, backend=backend)
    with pytest.raises(RuntimeError, match="cannot serve"):
        torch.vmap(lambda x: once(tx, x)[0])(torch.ones(2, 2))


def test_forcing_triton_on_the_cpu_says_what_it_takes():
    with pytest.raises(RuntimeError, match=r"'triton' cannot serve updates.*TRITON_INTERPRET=1"):
        once(gradrail.sgd(0.1, backend="triton"), torch.ones(2))


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(
        ValueError, match=r"'auto', 'native', 'triton', 'foreach', 'per_leaf'.*'cuda'"
    ):
        gradrail.clip_by_value(1.0, backend="cuda")


def test_the_report_has_a_choice_and_a_reason_for_each_group():
    report = gradrail.backend_report(
        [torch.ones(2).half(), None, UNUSUAL["sparse"], UNUSUAL["meta"]]
    )
    cpu, meta = torch.device("cpu"), torch.device("meta")
    assert set(report) == {(cpu, torch.float16), (cpu, torch.float32), (meta, torch.float32)}
    assert report[cpu, torch.float16].startswith("native")
    assert report[cpu, torch.float32].startswith("per_leaf")
    assert "sparse" in report[cpu, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [2.0, 3.0, torch.inf])
def test_foreach_launches_do_not_grow_with_the_leaves(accelerator, dtype, p):
    tx = gradrail.chain(
        gradrail.skip_nonfinite(backend="foreach"),
        gradrail.clip_by_global_norm(1.0, p, backend="foreach"),
        gradrail.clip_by_value(0.1, backend="foreach"),
    )
    launches = []
    for count in (2, 50):
        grads = [torch.full((3, 3), 9.0, dtype=dtype) for _ in range(count)]
        _, state = tx.update(copy(grads), tx.init(grads))
        with Operations() as seen:
            tx.update(grads, state)
        views = {
            "view",
            "as_strided",
            "_unsafe_view",
            "detach",
            "empty_like",
            "select",
            "split_with_sizes",
        }
        launches.append([name for name in seen.names if name not in views])
    assert launches[0] == launches[1]
