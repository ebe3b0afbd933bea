import pytest
import torch

from clanker.devices.decoding_check import checked_runner
from clanker.devices.kernel_choice import inference_kernels
from clanker.model import BlockDiffusion, Diffusion, Kernels, Runner, Sampling, Task
from clanker.recipe.objectives import KINDS
from tests.support.decoding import finish, state_of
from tests.support.networks import MASK, small_network

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
BLOCKS = BlockDiffusion(mask_id=MASK, eot_id=MASK - 1, block_len=4)
BOTH_WAYS = Diffusion(mask_id=MASK, eot_id=MASK - 1)
WAYS = [
    (objective, strategy)
    for name, objective in (("block", BLOCKS), ("diffusion", BOTH_WAYS))
    for strategy in KINDS[name].strategies
]


def ragged():
    shapes = [(0, 9), (3, 20), (600, 14), (17, 5), (40, 33)]
    return [state_of([1, 2] * n + [MASK] * new, MASK, n, context=2048) for n, new in shapes]


def network_on(device, adapter_rank):
    return small_network(device=device, adapter_rank=adapter_rank).requires_grad_(False)


@pytest.mark.parametrize(("objective", "strategy"), WAYS)
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9}])
def test_in_fp32_a_compiled_and_replayed_pass_writes_the_cpus_text(objective, strategy, settings):
    rank, sampling = 8 if objective is BLOCKS else 0, Sampling(strategy, **settings)
    runner = checked_runner(network_on(CUDA, rank), Kernels())
    assert runner.graphs is not None and runner.kernels.compiler
    on_cpu = Runner(network_on(torch.device("cpu"), rank), Kernels())
    texts = [finish(each, objective.decoder, ragged(), sampling)[0] for each in (runner, on_cpu)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(("objective", "strategy"), WAYS)
def test_a_pass_in_the_cards_own_type_waits_once_and_compiles_nothing(objective, strategy):
    runner = checked_runner(network_on(CUDA, 8), inference_kernels(CUDA))
    assert runner.graphs is not None and runner.kernels.compiler
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):  # the cache grows in the first, which drops graphs
            finish(runner, objective.decoder, ragged(), Sampling(strategy, top_p=0.9))
        tasks = [Task(objective.decoder(s, Sampling(strategy, top_p=0.9)), 1300) for s in ragged()]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                steps = []
                runner.run(tasks, steps.append)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(each.message) for each in waits) <= len(steps)
