import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from clanker.devices.gpu_specs import CARDS, card_named, parse_gpu
from clanker.devices.kernel_choice import choose_precision, fastest_kernels
from clanker.errors import UsageError
from clanker.model import Network
from clanker.model_loading.files import open_without_weights
from clanker.model_loading.loading import network_config
from clanker.planning.estimate import Machine, Plan
from clanker.planning.parents import PARENTS
from clanker.recipe.budget import Budget
from clanker.recipe.memory import MicroBatching
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.engines.pytorch.engine import TorchEngine
from tests.support.commands import SHAPE, clanker, twin_flags
from tests.support.models import make_parent


def plan(*flags, **settings):
    return clanker("plan", *flags, "--json", **settings).json()


def test_the_plan_compares_sizes_and_scales_with_the_budget():
    assert plan("--gpu", "A100-80GB", "--budget-hours", 20)["best_size"] == "base"
    assert all(size["fits"] for size in plan("--gpu", "A100-40GB")["sizes"])
    short, long = (plan("--size", "08b", "--budget-hours", hours) for hours in (20, 40))
    assert (short["sessions"], long["sessions"], round(short["parameters"] / 1e6)) == (2, 4, 768)
    assert long["tokens"] == pytest.approx(2 * short["tokens"])
    assert short["tokens_per_second"] == pytest.approx(short["tokens"] / 20 / 3600, abs=1)
    assert "base gives the best model" in clanker("plan", "--size", "08b").ok().out


def test_modals_price_has_cores_and_memory_and_a_boxs_is_its_own():
    on_modal, on_a_box = (plan("--size", "08b", *own) for own in ([], ["--dollars-per-hour", 2.5]))
    assert on_modal["dollars"] == pytest.approx(20.3 * (2.5 + 4 * 0.047 + 32 * 0.008 + 0.03), 1e-3)
    assert on_a_box["dollars"] == pytest.approx(20.3 * 2.5)


@pytest.mark.parametrize("dollars", [0.5, 4.8, 60, 1000])
def test_dollars_are_spent_and_never_exceeded(dollars):
    box = ["--size", "08b", "--gpu", "RTX4090", "--dollars-per-hour", 0.4]
    assert dollars - 0.07 <= plan(*box, "--dollars", dollars)["dollars"] <= dollars


def test_the_json_gives_the_cost_of_a_command_that_is_cut():
    flags = ["--dollars", 60, "--gpu", "RTX3090", "--size", "base"]
    whole, cut = plan(*flags), plan(*flags, "--scale", 0.01)
    assert whole["dollars"] == cut["dollars"] > whole["command_dollars"] > cut["command_dollars"]
    in_hours = plan("--budget-hours", 20, "--size", "base")
    assert in_hours["command_dollars"] == in_hours["dollars"]
    said = clanker("plan", *flags, "--scale", 0.01).ok().out
    assert f"or ${cut['command_dollars']:.2f}" in said


def test_the_command_prepares_no_more_than_twice_what_the_budget_reads():
    box = ["--gpu", "RTX4090", "--size", "base", "--scale", 300]
    for hours, source in ((5, False), (50, True)):
        found = plan(*box, "--budget-hours", hours)
        tokens = 1e9 * float(found["command"].partition("--scale ")[2].split()[0])
        assert tokens == pytest.approx(2 * found["tokens"], 0.05)
        assert found["data_bytes"] == pytest.approx(2 * tokens)
        assert ("350BT" in found["command"]) is source
    assert "--scale 0.1 " in plan("--size", "base", "--tokens", 100)["command"]
    assert "--scale" not in plan("--size", "base", "--dollars", 60, "--gpu", "RTX4090")["command"]


def test_a_model_that_does_not_fit_gets_no_command():
    found = plan("--size", "large", "--gpu", "RTX4090")
    assert (found["fits"], found["command"], found["command_dollars"]) == (False, None, None)


def test_08b_is_not_said_to_fit_a_t4():
    assert not plan("--size", "08b", "--gpu", "T4")["fits"]
    said = clanker("plan", "--size", "08b", "--gpu", "T4").ok().out
    assert "a card of 16 GB has 12.8 GiB to use: it does not fit" in said


@pytest.mark.parametrize(
    ("driver_name", "major", "reported_gib"),
    [("Tesla T4", 7, 14.56), ("NVIDIA A10G", 8, 21.98), ("NVIDIA L40S", 8, 44.39)],
)
def test_the_plan_fits_what_the_trainer_fits(driver_name, major, reported_gib, monkeypatch):
    card = card_named(driver_name)
    assert reported_gib - 0.1 < card.memory_gib <= reported_gib
    properties = SimpleNamespace(total_memory=card.memory_gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    kernels = fastest_kernels(major, choose_precision(major, None)[0], compiled=True)
    small = network_config(new_recipe(RecipeOptions("tiny")).model, 65_536, 0, None)
    for size, kind, seq_len in itertools.product(
        ("base", "08b", "large"), ("default", "blocks"), (None, 1024)
    ):
        recipe = new_recipe(RecipeOptions(size, kind, seq_len=seq_len))
        planned = Plan(recipe, 65_536, Budget("hours", 1), Machine(card), train_tokens=1)
        engine = TorchEngine(Network.empty(small, torch.device("meta")), recipe, kernels)
        engine.device = torch.device("cuda")
        for stage in recipe.stages:
            last_resort = MicroBatching(1, recompute=True)
            chosen = engine.micro_batching(recipe.step_shape(stage))
            assert (planned.fit(stage) or last_resort) == chosen


def test_modals_a10_is_planned_as_the_slower_a10g_and_each_is_known_by_its_driver():
    a10g, a10 = card_named("NVIDIA A10G"), card_named("NVIDIA A10")
    assert a10g == parse_gpu("A10G")[0] == CARDS["A10"]
    assert (a10g.peak_tflops, a10.peak_tflops, a10.name) == (70, 125, "A10")


def test_a_source_is_sized_by_its_files_and_cuts_a_budget_that_would_overfit_it(tmp_path):
    (tmp_path / "a.txt").write_text("word" * 250_000)
    (tmp_path / "b.txt").write_text("word" * 750_000)
    flags = ["--size", "base", "--dollars", 60, "--source", tmp_path]
    whole, half = plan(*flags), plan(*flags, "--scale", 0.0005)
    assert whole["tokens"] / whole["passes"] == pytest.approx(1e6, 1e-3)
    assert half["passes"] == pytest.approx(2 * whole["passes"], 1e-3)
    assert whole["max_dollars"] < 5 and "--scale" not in whole["command"]
    assert "holds about 1M tokens" in clanker("plan", *flags).ok().out


def test_a_source_of_the_users_is_never_replaced_and_a_bad_one_is_refused(data):
    much = ["--size", "base", "--budget-hours", 200, "--scale", 50]
    for source in (["--source", "hf:me/text"], ["--set", 'data.source=["hf:me/text"]']):
        command = plan(*much, *source)["command"]
        assert "hf:me/text" in command and "fineweb" not in command
    clanker("plan", "--source", "missing").refused("is not a file or a folder")
    clanker("plan", "--source", "hf:no name").refused("does not name a dataset")
    clanker("plan", "--source", "hf:me/text", "--data-dir", data).refused("Give only one")


def test_a_budget_that_cannot_work_is_refused():
    clanker("plan", "--dollars", 0.1).refused("does not pay for starting")
    clanker("plan", "--dollars", 5, "--steps", 9).refused("Give only one")
    clanker("plan", "--dollars", 0.55).refused("does not pay for starting a run", "with prep")
    clanker("plan", "--hours", 30).refused("Modal allows 23.5", "--budget-hours 30")


def test_the_advice_follows_the_amount_of_data_and_ends_with_its_command():
    little, much = (
        clanker("plan", "--budget-hours", 200, "--scale", scale).ok().out.splitlines()[-1]
        for scale in (0.01, 100)
    )
    assert "--recipe draft" in little and "--size" in much and "draft" not in much


def test_repeated_data_favours_a_smaller_size():
    little, much = (plan("--budget-hours", 2000, "--scale", scale) for scale in (0.01, 1000))
    assert (little["best_size"], much["best_size"]) == ("base", "large")


def test_small_steps_are_not_credited_with_the_cards_speed():
    tiny = plan("--size", "tiny")
    assert tiny["tokens_per_second"] == plan("--size", "tiny", "--gpu", "H100")["tokens_per_second"]
    said = clanker("plan", "--size", "tiny").ok().out
    assert "too small to fill a GPU" in said and "standard library" in said
    assert "too small" not in clanker("plan", "--size", "base", "--gpu", "H100:8").ok().out


def test_tiny_is_not_sold_hours_for_which_its_built_in_text_is_too_short():
    assert plan("--size", "tiny", "--dollars", 5, "--gpu", "RTX3090")["command_dollars"] < 2


def test_cheap_cards_are_planned_for_and_not_asked_of_modal():
    assert len({parse_gpu(n, on_modal=False) for n in ("RTX 4090", "rtx4090", "4090")}) == 1
    drivers = ("NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 5090", "NVIDIA RTX A6000")
    assert [card_named(name).memory_gb for name in drivers] == [24, 32, 48]
    assert [size["fits"] for size in plan("--gpu", "RTX3090")["sizes"]] == [True, True, False]
    with pytest.raises(UsageError, match="Modal has no RTX-4090"):
        parse_gpu("RTX4090")


def test_a_parent_is_planned_for_without_its_weights(hub, data, tmp_path):
    make_parent(parent := tmp_path / "parent", data)
    hub.add_repo("org/parent", {path.name: path.read_bytes() for path in parent.iterdir()})
    env = hub.env() | {"HF_HOME": str(tmp_path / "home")}
    remote = plan("--init-from", "org/parent", "--recipe", "convert", env=env)
    assert remote["parameters"] == plan("--init-from", parent, "--recipe", "convert")["parameters"]
    fetched = {path.name for path in tmp_path.glob("home/**/snapshots/*/*")}
    assert fetched == {"config.json", "tokenizer.json"}


@pytest.mark.network
def test_the_smaller_suggested_parent_has_the_shape_that_the_hub_gives():
    assert open_without_weights(PARENTS[-1].name).shape == PARENTS[-1].shape


def as_if_on(card, metrics, tokens_per_second):
    events = [json.loads(line) for line in metrics.read_text().splitlines()]
    changes = {"hardware": card, "tokens_per_second": tokens_per_second}
    lines = (json.dumps(e | {k: v for k, v in changes.items() if k in e}) for e in events)
    metrics.write_text("\n".join(lines))


def test_a_pilots_speed_is_used_for_the_same_work_on_the_same_card(twin, tmp_path):
    shutil.copytree(twin, pilot := tmp_path / "checkpoints/pilot")
    as_if_on("NVIDIA GeForce RTX 4090", pilot / "metrics.jsonl", 1234)
    same = plan(*SHAPE, "--gpu", "4090", "--lr-scale", 2, cwd=tmp_path)
    assert same["speed_measured"] and same["tokens_per_second"] == pytest.approx(1234, 0.05)
    for other in (["--gpu", "3090"], ["--gpu", "4090:2"], ["--gpu", "4090", "--n-layers", 2]):
        assert not plan(*SHAPE, *other, cwd=tmp_path)["speed_measured"]


@pytest.mark.slow
def test_the_smoke_runs_speed_is_kept_for_the_plan(corpus, tmp_path):
    assert (
        "--scale 0" not in clanker("launch", *twin_flags(corpus), "--smoke", cwd=tmp_path).ok().err
    )
    (metrics,) = tmp_path.glob("checkpoints/.*/*/metrics.jsonl")
    as_if_on("Tesla T4", metrics, 1234)
    said = clanker("plan", *SHAPE, "--gpu", "T4", cwd=tmp_path).ok().out
    assert "measured in the smoke run" in said and "at 1,234 a second" in said


def test_a_budget_that_would_overfit_is_cut_in_the_command_and_that_is_said(data):
    flags = ["--size", "base", "--dollars", 20, "--gpu", "4090", "--data-dir", data]
    said = clanker("plan", *flags).ok().out
    assert "overfit after about 17" in said and "cut to 17 epochs" in said
    assert "--epochs 17 " in said
    assert "would be wasted" in clanker("plan", "--size", "base", "--scale", 0.01).ok().out


def test_sizes_are_compared_for_a_built_in_recipe_too():
    advice = plan("--dollars", 60, "--gpu", "4090", "--recipe", "blocks")
    assert {size["recipe"] for size in advice["sizes"]} == {"blocks"}
    assert "--size base --recipe blocks" in advice["command"]


def test_a_sweeps_winning_flags_do_not_change_the_size_that_is_advised():
    winner = ["--set", "optimizer.weight_decay=0.1"]
    assert (
        "--size base --set optimizer.weight_decay=0.1" in plan("--dollars", 60, *winner)["command"]
    )


def test_too_little_data_and_a_price_for_several_cards_are_explained():
    said = clanker("plan", "--scale", 0.0001, "--gpu", "4090:4", "--dollars-per-hour", 2).ok().out
    assert "No size makes a good model" in said and "--epochs" in said
    assert "for all 4 cards together" in said
