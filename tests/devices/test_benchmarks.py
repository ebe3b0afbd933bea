"""The GPU's benchmarks, as far as they run without a GPU and without torch's CUDA build."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.compiled_baseline import CompiledBaseline
from benchmarks.cuda_code.decoding import Syncs
from benchmarks.cuda_code.emitting import Kernel
from benchmarks.cuda_code.interpreter import round_to_bf16
from benchmarks.cuda_code.ledger import Ledger
from benchmarks.flash_stand_in import flash_on_cpu
from benchmarks.gpu_drafting import time_drafter
from benchmarks.workload import Workload
from tests.support.commands import ROOT, clean_environment
from tests.support.networks import CPU, random_batch, small_network


def test_the_ledger_counts_what_is_moved_and_kept():
    x, ledger = torch.empty(100, 10, device="meta"), Ledger()
    kernel = Kernel(
        "k", "def k(in_out_ptr0, in_ptr0, xnumel, XBLOCK : tl.constexpr):", ledger.launch
    )
    with ledger:
        total = x + x  # two reads and a write
        product = total.T @ total  # a view, and arithmetic
        kernel.run(product, total, 100, stream=None)
        del total
    assert ledger.moved_bytes == 3 * 4000 + 2 * 400 + 4000
    assert (ledger.peak_bytes, ledger.live_bytes) == (4400, 400)


def test_the_interpreter_rounds_to_bf16_as_torch_does():
    numbers = torch.cat([torch.randn(1000), 1 + torch.arange(8) / 256, torch.tensor([-torch.inf])])
    assert np.array_equal(round_to_bf16(numbers.numpy()), numbers.bfloat16().view(torch.uint16))


def test_the_compiled_baseline_learns_as_the_plain_one_does_without_compiling_again():
    graphs, losses = [], []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    batches = [random_batch(lengths) for lengths in ([30, 2, 32], [32, 9, 3, 20])]
    for compiler in (None, counting):
        torch.manual_seed(0)
        model = CompiledBaseline(small_network(n_kv_heads=4).config, CPU, compiler)
        with flash_on_cpu():
            losses.append([model.step(batch, 32, 2) for batch in 2 * batches])
    assert losses[1] == pytest.approx(losses[0], rel=0.01) and losses[1][2] < losses[1][0]
    assert len(graphs) == 2  # a block, and the head


@pytest.mark.slow
def test_the_gpu_benchmark_times_every_stage_and_the_baseline_with_few_packages(tmp_path):
    for name in ("transformers", "tokenizers", "datasets", "pyarrow", "huggingface_hub", "rich"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--workloads", "tiny"]
    variables = clean_environment() | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([*command, "--json"], cwd=ROOT, env=variables, text=True)
    timed = [line for line in map(json.loads, printed.splitlines()) if "tokens_per_second" in line]
    stages = [(line["side"], line["stage"]) for line in timed]
    assert stages == [("ours", 2), ("ours", 1), ("ours", 3), ("ours", 4), ("baseline", 2)]
    decoded = [line for line in map(json.loads, printed.splitlines()) if "decoding" in str(line)]
    ways = [line["strategy"] for line in decoded if line.get("new_tokens_per_second")]
    assert ways == ["causal"] * 3 + ["speculative"] * 3 + ["ancestral"] * 3
    assert decoded[-1]["skipped"] == "transformers is not installed"
    late = subprocess.run([*command, "--minutes", "0"], cwd=ROOT, capture_output=True, text=True)
    assert late.returncode == 1 and late.stdout.count("out of time") == 5


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_benchmark_times_a_drafters_answers_step_and_round(device):
    answers, step, decoding = time_drafter(Workload.named("tiny"), torch.device(device))
    assert answers["answer_tokens_per_second"] > decoding["plain_tokens_per_second"]
    assert step["tokens_per_second"] > 0 and decoding["break_even"] > 1


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: (x * 2).sum(), 0),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: torch.rand(2, generator=torch.Generator()).numpy(), 0),
        (lambda x: x[x > 1], 1),
        (lambda x: int(x.sum()) + bool(x.any()), 2),
    ],
)
def test_every_way_to_wait_for_a_card_is_counted(work, waits):
    x, syncs = torch.arange(4), Syncs()
    with torch.inference_mode(), syncs.watching():
        work(x)
    assert syncs.count == waits
