"""The start-up check, with faulty kernels and compilers put in its way."""

import sysconfig
from dataclasses import replace

import pytest
import torch

from benchmarks.flash_stand_in import flash_on_cpu, strict_backward, strict_forward
from benchmarks.workload import Workload
from clanker.devices.kernel_choice import fastest_kernels
from clanker.errors import ClankerError
from clanker.model import Kernels, random_network, span_attention
from clanker.model import kernels as kernels_module
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.engines.pytorch import kernel_check
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.kernel_check import KernelCheck
from tests.support.networks import CPU

FLASH = fastest_kernels(8, "bf16", compiled=False)
COMPILED = replace(FLASH, compiler="inductor")


def workload(recipe="default"):
    shape = {"d_model": 32, "n_layers": 2, "n_heads": 2, "d_ff": 48}
    recipe_name = "blocks" if recipe == "convert" else recipe
    made = new_recipe(RecipeOptions("tiny", recipe=recipe_name, seq_len=64, batch=4, **shape))
    if recipe == "convert":
        made = replace(made, adapter_rank=4, stages=Workload.named("convert").recipe.stages)
    return Workload(made, 300)


def rehearsed(kernels, recipe="default", major=None):
    work = workload(recipe)
    check, stage = KernelCheck(work.config, CPU), work.main_stage
    network = random_network(work.config, CPU, kernels.dtype)
    engine = TorchEngine(network, work.recipe, check.available(kernels, major), check=check)
    engine.rehearse(work.batches(stage, 1)[0], work.recipe.step_shape(stage))
    return engine


def compile_with(monkeypatch, compiler):
    """`compiler(function, split_reductions)` stands in for inductor."""
    monkeypatch.setattr(kernels_module, "_compile", lambda f, _, split: compiler(f, split))


def leaky(q, k, v, offsets, _, longest_q, longest_k, *rest):
    whole = offsets[[0, -1]]
    return strict_forward(q, k, v, whole, offsets.new_tensor([0, len(k)]), len(q), len(k), *rest)


def wrong_backward(*arguments):
    grad_q, grad_k, grad_v = strict_backward(*arguments)
    return grad_q, 2 * grad_k, grad_v


def missing(*arguments):
    raise RuntimeError("no kernel image is available")


def with_wrong_gradient(function):
    def faulty(*arguments):
        out = function(*arguments)
        return 2 * out - out.detach() if function.__name__ == "_after_attention" else out

    return faulty


@pytest.mark.parametrize("recipe", ["default", "blocks", "convert"])
def test_good_kernels_are_kept(recipe):
    with flash_on_cpu():
        engine = rehearsed(FLASH, recipe)
    assert engine.kernels.attention is FLASH.attention and engine.fallbacks == {}


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [
        ("default", {"forward": leaky}),
        ("default", {"forward": missing}),
        ("default", {"backward": wrong_backward}),
        ("blocks", {"backward": wrong_backward}),
        ("convert", {"backward": missing}),
    ],
)
def test_a_bad_flash_kernel_is_replaced_with_a_warning(caplog, recipe, kernel):
    with flash_on_cpu(**kernel):
        engine = rehearsed(FLASH, recipe)
    assert engine.kernels.attention is span_attention and list(engine.fallbacks) == ["no_flash"]
    assert "Using SDPA" in caplog.text and "That costs" in caplog.text


def test_the_check_meets_the_very_shapes_that_training_compiles(monkeypatch):
    shapes = {True: set(), False: set()}
    working = KernelCheck.checked
    checking = []

    def noting(function, split):
        def call(*arguments):
            tensors = [(x.shape, x.dtype) for x in arguments if torch.is_tensor(x)]
            shapes[bool(checking)].add((function.__name__, *tensors))
            return function(*arguments)

        return call

    def flagged(*arguments):
        checking.append(True)
        kernels = working(*arguments)
        checking.clear()
        return kernels

    compile_with(monkeypatch, noting)
    monkeypatch.setattr(KernelCheck, "checked", flagged)
    with flash_on_cpu():
        rehearsed(COMPILED)
    assert shapes[True] == shapes[False] and len(shapes[True]) == 4


@pytest.mark.parametrize(
    ("compiler", "fallback"),
    [
        (lambda f, split: f if split else with_wrong_gradient(f), "split_reductions"),
        (lambda f, split: with_wrong_gradient(f), "uncompiled"),
        (lambda f, split: missing, "uncompiled"),
    ],
)
def test_bad_compiled_code_costs_no_more_than_it_must(monkeypatch, compiler, fallback):
    compile_with(monkeypatch, compiler)
    with flash_on_cpu():
        engine = rehearsed(COMPILED)
    assert list(engine.fallbacks) == [fallback] and engine.kernels.attention is FLASH.attention
    assert (engine.kernels.compiler is None) == (fallback == "uncompiled")


def test_wrong_code_stays_replaced_when_memory_is_too_short_to_check_the_next(monkeypatch, caplog):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    compile_with(monkeypatch, lambda f, split: out_of_memory if split else with_wrong_gradient(f))
    work = workload()
    with flash_on_cpu():
        (batch,) = work.batches(work.main_stage, 1)
        kernels = KernelCheck(work.config, CPU).checked(COMPILED, batch, shape=None)
    assert kernels.split_reductions and "too little memory to check" in caplog.text


def test_a_micro_batch_that_shrinks_in_mid_run_is_checked_again(monkeypatch):
    def wrong_when_small(function, split):
        def call(*arguments):
            is_small = function.__name__ == "_after_attention" and len(arguments[1]) < 256
            return (with_wrong_gradient(function) if is_small else function)(*arguments)

        return call

    compile_with(monkeypatch, wrong_when_small)
    work = workload()
    shape = work.recipe.step_shape(work.main_stage)
    with flash_on_cpu():
        engine = rehearsed(COMPILED)
        assert engine.fallbacks == {}
        engine._shrink(shape)
        engine.step(work.batches(work.main_stage, 1)[0], shape, 0.1, 0)
    assert list(engine.fallbacks) == ["uncompiled"]


@pytest.mark.parametrize("fault", [None, "numbers", "import"])
def test_flash_attention_3_is_used_on_hopper_where_it_loads_and_passes(monkeypatch, fault):
    active = [False]

    def use(wanted):
        if fault == "import":
            raise ImportError("undefined symbol")
        active.append(wanted)

    def backward(*arguments):
        is_faulty = active[-1] and fault == "numbers"
        return (wrong_backward if is_faulty else strict_backward)(*arguments)

    monkeypatch.setattr(kernel_check, "has_flash_3", lambda: True)
    monkeypatch.setattr(kernel_check, "use_flash_3", use)
    with flash_on_cpu(backward=backward):
        assert rehearsed(FLASH, major=8).fallbacks == {} and active == [False]
        engine = rehearsed(FLASH, major=9)
    assert active[-1] == (fault is None) and engine.kernels.attention is FLASH.attention
    assert list(engine.fallbacks) == (["no_flash_3"] if fault else [])


@pytest.mark.parametrize("lacking", ["gcc", "Python.h"])
def test_a_box_that_cannot_compile_is_told_what_to_install(monkeypatch, tmp_path, lacking):
    if lacking == "gcc":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    check = KernelCheck(workload().config, CPU)
    assert check.available(COMPILED, 8) == FLASH
    assert f"no {lacking}" in check.fallbacks["uncompiled"]
    assert "apt-get install" in check.fallbacks["uncompiled"]


def test_a_precision_that_cannot_work_is_refused():
    with pytest.raises(ClankerError, match="--precision fp32"):
        rehearsed(Kernels(torch.float8_e5m2))
