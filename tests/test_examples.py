import os
import re
import socket

import pytest

from tests.forks import run_script
from tests.processes import LOOPBACK
from tests.support import ROOT, python


def example(name, *arguments):
    return run_script(ROOT / "examples" / f"{name}.py", *arguments)


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


@pytest.fixture
def plot(tmp_path):
    """Where an example is to save its plot, which it must have done by the end."""
    yield tmp_path / "plot.png"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


# The longest goes first, so that the other workers have something to do meanwhile.
def test_distilgpt2_in_bf16_follows_float32_where_torchs_adamw_falls_behind(tmp_path):
    options = ["--steps", "2", "--length", "32", "--held-out", "2", "--out", tmp_path]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "build/bitsandbytes")}
    printed = python("examples/finetune.py", *options, env=environment)
    rows = re.findall(r"([\d.]+) \| ([\d.]+) \| (\d+) MB", printed)
    wide, nearest, ours, _, _ = (float(before) - float(after) for before, after, _ in rows)
    assert abs(ours - wide) < (wide - nearest) / 2
    # distilgpt2 has 81.9 M parameters.
    sizes = [int(size) / 81.9 for _, _, size in rows]
    assert sizes == pytest.approx([8, 4, 8, 4, 2], abs=0.1)
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_runs(tmp_path):
    tables = [
        "--tables",
        "step",
        "clip",
        "others",
        "derivatives",
        "inner_loop",
        "unclipped",
        "outer_step",
        "fallback",
        "--workloads",
        "maml-mlp",
    ]
    # The times do not matter here, and only a peer would be compiled.
    environment = {**os.environ, "GRADRAIL_BURST_SECONDS": "0", "TORCHDYNAMO_DISABLE": "1"}
    python("-m", "benchmarks", *tables, "--out", tmp_path, env=environment)
    assert (tmp_path / "benchmark.md").read_text(encoding="utf-8").count("| maml-mlp |") == 22


def test_the_demo_learns_through_bad_batches_where_plain_adam_does_not(plot):
    printed = example("demo", "--plot", plot)
    guarded, unguarded = numbers(r"([\d.]+)% held-out", printed)
    assert "backend: native" in printed
    assert "\nfused: skip_nonfinite, monitor, clip_by_global_norm, " in printed
    norm, peak = re.findall(r"norm (\S+); peak (\d+) at step \d+, \d+% in \d.weight", printed)[-1]
    assert float(peak) > 100 * float(norm)
    assert guarded > 95
    assert unguarded < 20


@pytest.mark.parametrize(("options", "layers"), [([], "024"), (["--frozen-body"], "4")])
def test_maml_improves_learns_its_rates_and_contains_its_faults(plot, options, layers):
    printed = example("maml", "--steps", "40", "--plot", plot, *options)
    before, after = numbers(r"([\d.]+)%", printed)
    assert after > before
    assert re.search(r"skipped: [1-9]\d*; bad weights: \[\]", printed)
    rates = dict(re.findall(r"rates of layer (\d): (.*)", printed))
    assert [layer for layer, own in rates.items() if len(set(own.split())) == 3] == list(layers)
    assert re.findall(r"an outer step with (\w+): [\d.]+ ms", printed) == ["gradrail", "torchopt"]


def test_learnt_weights_single_out_the_corrupted_labels(plot):
    printed = example("find_bad_labels", "--steps", "6", "--epochs", "10", "--plot", plot)
    assert numbers(r"([\d.]+)% have", printed)[0] > 75  # by chance it would be 30


def test_a_learnt_threshold_lowers_the_loss():
    before, after = numbers(r"loss ([\d.]+)", example("learn_threshold", "--steps", "25"))
    assert after < before


def test_our_meta_gradient_is_exact_and_torchopts_is_not():
    printed = example("meta_gradient_error", "--inner-steps", "3")
    assert max(numbers(r"\de-\d+", printed)) < 1e-6
    assert min(numbers(r"(\d+)%", printed)) > 1


def test_every_rule_can_be_compared(plot):
    printed = example("compare_rules", "--steps", "10", "--seeds", "1", "--plot", plot)
    assert len(numbers(r"\((\d+)%\)", printed)) == 13 * 3


def test_optimizers_can_be_compared(plot):
    names = ["muon", "schedule_free_adamw", "adafactor", "sgd", "cautious adamw"]
    options = ["--steps", "4", "--plot", plot, "--optimizers", *names]
    printed = example("compare_optimizers", *options)
    sizes = dict(re.findall(r"\| ([\w ]+) \| ([\d.]+) \|", printed))
    assert (sizes["sgd"], sizes["cautious adamw"], sizes["adafactor"]) == ("4.0", "8.0", "0.2")
    assert (
        max(numbers(r"([\d.]+) \| \w+ \| [\w.]+ \|\n", printed)) < 4.85
    )  # by chance it would be that


def test_in_bf16_each_setting_learns_at_a_small_rate_where_plain_bf16_does_not(plot):
    options = ["--steps", "20", "--rates", "2e-5", "--seeds", "1", "--plot", plot]
    printed = example("low_precision", *options)
    wide, plain, *others = numbers(r"([\d.]+) \(\S+\) \|\n", printed)
    assert len(others) == 6
    assert max(abs(loss - wide) for loss in others) < (plain - wide) / 2
    assert numbers(r"8-bit moments \| ([\d.]+)", printed) == [8.2, 6.2]


def test_the_transformer_learns_at_real_rates_and_resumes_bit_for_bit(tmp_path):
    def run(name, *options):
        own = ["--steps", "20", "--log-every", "2", "--checkpoint", tmp_path / name, *options]
        return example("train_with_muon", *own)

    whole, _, rest = run("a"), run("b", "--stop-after", "9"), run("b")
    assert "Muon's rate 0.02, AdamW's rate 0.003\n" in whole
    assert "after step 9" in rest
    assert numbers(r"loss ([\d.]+)", rest) == numbers(r"loss ([\d.]+)", whole)[4:]
    assert numbers(r"held-out loss ([\d.]+)", whole)[0] < 4  # by chance it would be 4.85


def test_word_vectors_are_learnt_in_sparse_tables():
    printed = example("word_vectors", "--steps", "300", "--rows", "10000")
    first, last = numbers(r"held-out loss ([\d.]+)", printed)
    assert first == pytest.approx(6 * 0.693, abs=0.01)
    assert last < 2.6  # a model that knew only the share of true pairs would get 2.70


def test_under_torchrun_both_ranks_skip_and_agree():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
    environment = {**os.environ, **LOOPBACK}
    printed = python(*launcher, "--nproc-per-node", "2", "examples/sharded.py", env=environment)
    first, second = re.findall(r"rank \d: (.*)", printed)
    assert first == second
    assert first.startswith("skipped 1,")
