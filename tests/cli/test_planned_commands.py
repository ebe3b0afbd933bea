"""The commands that `plan` prints can be typed as they are, and cannot overspend."""

import json
import re
import shlex
from pathlib import PurePosixPath

import pytest
from torch.distributed.run import get_args_parser

from clanker.cli import launch, plan, sweep, train
from clanker.cloud import verbs
from clanker.cloud.ledger import Account
from clanker.cloud.options import CloudOptions
from clanker.devices.gpu_specs import FREE_EGRESS_GIB
from clanker.hub_mirror.options import MirrorOptions
from clanker.launch.checks import check_recipe, check_values
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.options import collect
from clanker.planning.estimate import SESSION_OVERHEAD_HOURS
from clanker.planning.modal_hardware import PREP_HARDWARE, Hardware
from clanker.sweeps.pilots import SweepOptions, plan_pilots
from tests.support.models import make_parent

PRICED = ["--gpu", "4090", "--dollars-per-hour", 0.5]


@pytest.fixture
def said(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        capsys.readouterr()
        plan.command.main([str(flag) for flag in flags], standalone_mode=False)
        return capsys.readouterr().out

    return run


def commands_in(text):
    return re.findall(r"^ +((?:python|modal|clanker|torchrun) .*)$", text, re.MULTILINE)


def parsed(line):
    """Its options, after the parser and the first checks of the program that the line is for."""
    match shlex.split(line.removeprefix("modal deploy modal_app.py && ")):
        case ["modal", "run", "--detach", "modal_app.py", *rest] | [
            "modal",
            "run",
            "modal_app.py",
            *rest,
        ]:
            assert callable(verbs.parse(rest, PurePosixPath("/volumes")))
            verb = "train" if rest[0].startswith("-") else rest.pop(0)
            values = getattr(verbs, verb).make_context(verb, rest).params
            assert collect(CloudOptions, values).gpu
            return values | {"chain": verb == "chain"}
        case ["python", "a100_train.py", *rest]:
            values = launch.command.make_context("launch", rest).params
            options, machine = collect(LaunchOptions, values), collect(MachineOptions, values)
            machine.require_price(options)
            check_values(options)
            check_recipe(options, None, ranks=1)
            assert not (machine.chain and machine.smoke)
            return values
        case ["clanker", "sweep", *rest]:
            values = sweep.command.make_context("sweep", rest).params
            options = collect(LaunchOptions, values)
            MachineOptions(max_dollars=values["max_dollars"]).require_price(options)
            assert len(plan_pilots(options, collect(SweepOptions, values))) == 3
            return values
        case ["torchrun", *rest]:
            found = get_args_parser().parse_args(rest)
            return parsed(
                shlex.join(["python", found.training_script, *found.training_script_args])
            )
        case ["python", "train.py", *rest]:
            values = train.command.make_context("train", rest).params
            return values | {"max_dollars": values["hours"] * values["dollars_per_hour"]}
    raise AssertionError(f"No such program: {line}")


@pytest.mark.parametrize(
    "machine", [[], ["--gpu", "H100!:8", "--hours", 6], ["--gpu", "4090:2"], PRICED], ids=str
)
def test_every_printed_command_is_accepted_by_its_program_and_has_a_limit(
    machine, said, data, tmp_path
):
    make_parent(parent := tmp_path / "a parent", data)
    (source := tmp_path / "it's $MINE=1.txt").write_text("word" * 1000)
    (recipe := tmp_path / "mine.toml").write_text('size = "base"\n')
    for flags in (
        [],
        ["--dollars", 500, "--scale", 100],
        ["--dollars", 30, "--recipe", "blocks", "--source", source],
        ["--size", "base", "--tokens", 10**11, "--source", "hf:me/a", "--source", source],
        ["--size", "08b", "--steps", 50, "--seq-len", 1024, "--lr-scale", 2],
        ["--size", "base", "--budget-hours", 99, "--set", "optimizer.weight_decay=0.1"],
        ["--recipe", recipe, "--budget-hours", 99],
        ["--init-from", parent, "--recipe", "convert", "--budget-hours", 99],
        ["--size", "tiny"],
        ["--data-dir", data],
    ):
        lines = commands_in(said(*machine, *flags))
        table = json.loads(said(*machine, *flags, "--json"))
        assert lines[-1] == table["command"]
        assert {table["smoke_command"], table["sweep_command"]} <= {*lines, None}
        for values in map(parsed, lines):
            assert values["max_dollars"] > 0
            assert source not in flags or str(source) in values["source"]
        limit = parsed(lines[-1])["max_dollars"]
        assert table["command_dollars"] < limit == pytest.approx(table["max_dollars"], abs=0.4)


@pytest.mark.parametrize("machine", [[], PRICED], ids=str)
@pytest.mark.parametrize("dollars", [2, 15, 60, 1000])
def test_a_run_and_its_trials_together_stay_within_the_dollars(machine, dollars, said):
    text = said(*machine, "--size", "base", "--scale", 100, "--dollars", dollars)
    commands = list(map(parsed, commands_in(text)))
    # On Modal the run's limit covers its smoke run.
    limits = [each["max_dollars"] for each in commands if machine or not each.get("smoke")]
    assert 0.97 * dollars < sum(limits) <= dollars + 1e-9


@pytest.mark.parametrize("dollars", [1, 10, 39.5, 41, 300])
def test_the_limit_lets_the_run_finish_on_modal_after_prep_and_a_smoke_run(dollars, said):
    *trials, run = map(parsed, commands_in(said("--size", "08b", "--dollars", dollars)))
    price = Hardware.with_gpu(run["gpu"]).dollars_per_hour
    prep = PREP_HARDWARE.dollars_per_hour * (run["scale"] or 4) / 4
    account = Account(prep + sum(t["max_dollars"] for t in trials[:1]), run["max_dollars"])
    hours_left, sessions = run["budget_hours"], 0
    while hours_left > 1e-9:
        assert account.can_afford(price, 12 * 3600)
        box = account.box_seconds(price, 12 * 3600) / 3600
        trained = min(box - SESSION_OVERHEAD_HOURS, hours_left)
        account = account.plus(price * (trained + SESSION_OVERHEAD_HOURS), 0)
        hours_left, sessions = hours_left - trained, sessions + 1
    assert run["chain"] is (sessions > 1)


def test_a_box_whose_prep_pushes_the_run_past_one_session_gets_a_chain(said):
    short, long = (said(*PRICED, "--size", "base", "--budget-hours", hours) for hours in (9, 11.8))
    assert [parsed(commands_in(text)[-1])["chain"] for text in (short, long)] == [False, True]


def test_a_long_run_comes_after_a_smoke_run_a_sweep_a_mirror_and_on_exit(said):
    flags = [*PRICED, "--size", "base", "--budget-hours"]
    long, short = said(*flags, 148), said(*flags, 1)
    words = ["--smoke", "clanker sweep", "--hf-repo", "--on-exit", "--budget-hours 148"]
    assert sorted(words, key=long.index) == words
    assert not any(word in short for word in words)
    assert "sweep" not in said(*flags, 148, "--lr-scale", 2)
    assert "A sweep of it is left out, since it could cost $" in said(*flags, 4)


def test_the_mirror_that_is_advised_on_modal_stays_within_the_free_egress(said):
    flags = ["--size", "08b", "--scale", 100, "--budget-hours"]
    checkpoint_gib = json.loads(said(*flags, 1, "--json"))["mirror_bytes"] / 4.5 / 2**30
    for hours in (20, 70, 500):
        advised = re.search(r"--mirror-minutes (\d+)", said(*flags, hours))
        minutes = int(advised[1]) if advised else MirrorOptions.mirror_minutes
        assert minutes >= MirrorOptions.mirror_minutes
        assert 60 * hours / minutes * checkpoint_gib < FREE_EGRESS_GIB
