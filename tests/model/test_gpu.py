from dataclasses import replace

import pytest
import torch

from clanker.devices import kernel_choice
from clanker.model import Kernels, dense_attention
from clanker.training.engines.pytorch.kernel_check import KernelCheck
from clanker.training.engines.pytorch.pinned import empty_on_host
from tests.support.commands import clanker
from tests.support.networks import gradients, random_batch, relative_error, small_network
from tests.support.runs import logged, status

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def fastest(compiled):
    major = kernel_choice.capability(CUDA)
    return kernel_choice.fastest_kernels(
        major, kernel_choice.choose_precision(major, None)[0], compiled
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("head_dim", [64, 96, 128])
def test_the_fast_kernels_match_the_reference_and_pass_the_start_up_check(compiled, head_dim):
    network, kernels = small_network(device=CUDA, head_dim=head_dim), fastest(compiled)
    batch = random_batch([1000, 1, 23, 1024])
    batch = replace(batch, weights=batch.weights * 1024).to(CUDA)
    expected = gradients(network, batch, Kernels(attention=dense_attention))
    assert relative_error(gradients(network, batch, kernels), expected) < 0.05
    check = KernelCheck(network.config, CUDA)
    assert check.checked(kernels, random_batch([1000, 1, 23, 1024]), shape=None) == kernels


def test_a_micro_step_never_waits_for_the_device():
    network, batch = small_network(device=CUDA), random_batch([100, 156])
    network(batch.to(CUDA), fastest(compiled=True)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = network(batch.to(CUDA), fastest(compiled=True))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_a_checkpoints_copy_is_pinned():
    assert all(copy.is_pinned() for copy in empty_on_host([torch.ones(3, device=CUDA)] * 2))


def test_a_run_moves_between_the_cpu_and_the_gpu(train, run, twin):
    clanker(*train, "--stop-at-step", 4).ok()
    result = clanker(*train, "--device", "cuda", "--stop-at-step", 16).ok()
    assert "warning" not in result.err
    clanker(*train).ok()
    assert status(run).state == "finished"
    assert dict(logged(run)) == pytest.approx(dict(logged(twin)), rel=0.05)
    scores = [
        clanker("eval", run, "--device", d, "--json").json()["nelbo"] for d in ("cpu", "cuda")
    ]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)
