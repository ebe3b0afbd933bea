"""The engine on JAX, on virtual CPU devices. JAX runs only in processes of its own."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.xla_twin import XLA_STEP, on_chips, there_and_back
from clanker.devices import probe
from clanker.errors import UsageError
from clanker.planning.parents import PARENTS
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.xla_support import check_trains_on_xla
from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.run import RunFolder
from tests.support.commands import ROOT, SHAPE, before_call, clanker, clean_environment
from tests.support.runs import assert_close_weights, logged, status


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("case", "seq_len"),
    [
        ("block", 64),
        *(
            pytest.param(case, 512, marks=pytest.mark.slow)
            for case in ("diffusion", "causal", "block")
        ),
    ],
)
def test_eight_chips_take_torchs_steps_and_compile_once(case, seq_len):
    (table,) = python(
        "-m", "benchmarks.xla_parity", "--json", "--cases", case, "--seq-len", seq_len
    )
    errors = table[case]
    assert errors.pop("compilations") == 1 and errors.pop("update") < 1e-3
    assert max(errors.values()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("chips", "sizes"), [(8, ["base", "08b"]), (1, ["base"])])
def test_every_stage_lowers_for_a_v5e(chips, sizes):
    stages = python("-m", "benchmarks.tpu", "--json", "--lower", chips, "--sizes", *sizes)
    assert len(stages) == len(sizes) * (5 + 3)
    assert all(s["fits"] and s["tpu_kernels"] >= 3 and s["rows"] % chips == 0 for s in stages)


@pytest.mark.slow
def test_the_tiles_between_documents_are_skipped():
    script = """
import torch
from clanker.model import causal_batch
from clanker.training.engines.xla.attention import needed_tiles
from clanker.training.engines.xla.packs import Pack, PackShape
lengths, shape = torch.tensor([1024, 600, 424]), PackShape(2048, None)
packs = shape.packs_of(causal_batch(torch.zeros(2048).long(), lengths, lengths), [(0, 2048)], 1, 1)
print(needed_tiles(Pack(*(each[0, 0] for each in packs)), shape).astype(int).tolist())
"""
    assert python("-c", script) == [[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]]


@pytest.mark.slow
def test_a_run_goes_to_xla_and_back_through_a_kill_a_rollback_and_the_mirror(
    train, run, hub, tmp_path
):
    train = [*train, "--val-every", 20, "--recipe", "blocks"]
    log = there_and_back(train, 40, run, twin := tmp_path / "twin", hub)
    assert "leaves 33% of the 3 chips idle" in log
    assert dict(logged(run)) == pytest.approx(dict(logged(twin)), rel=1e-3)
    ours, theirs = (
        of_kind(read_metrics(each / "metrics.jsonl"), "validation") for each in (run, twin)
    )
    assert [e["step"] for e in ours] == [6, 20, 39, 40] and ours[1]["samples"]
    for key in ("val_nelbo", "val_causal_loss"):
        assert [e[key] for e in ours[1::2]] == pytest.approx([e[key] for e in theirs], rel=1e-3)
    assert_close_weights(run, twin, 1e-2)


@pytest.mark.slow
def test_a_new_run_fills_the_chips_starts_from_a_parent_and_skips_what_is_not_finite(
    trained, data, run
):
    flags = ["train", "--data-dir", data, "--ckpt-dir", run, "--init-from", trained, "--steps", 3]
    poison = before_call(XLA_STEP, "if calls == 2: args[1].weights[0] = float('nan')")
    result = on_chips(3, *flags, "--precision", "bf16", hook=poison).ok()
    record = RunFolder(run).checkpoints()[0].record
    assert record.counters.rows % 3 == 0 and "idle" not in result.err
    assert record.counters.skipped_steps == 1 and "From its parent to this model" in result.out
    assert np.isclose(status(run).val_nelbo, status(trained).val_nelbo, rtol=0.2)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"recipe": "convert"}, "--recipe convert"),
        ({"recipe": "draft"}, "--recipe draft"),
        ({"recipe": "blocks", "lora_rank": 8}, "--lora-rank"),
        ({"recipe": "blocks", "set": ("stages.1.distill=[0.5, 0.5]",)}, "distill"),
    ],
)
def test_what_does_not_train_there_is_refused_by_name(options, name):
    with pytest.raises(UsageError, match=f"does not train .*{name}"):
        check_trains_on_xla(new_recipe(RecipeOptions(**options), source=PARENTS[0]))


def test_a_promised_tpu_that_is_not_there_is_said_before_any_data(corpus, tmp_path):
    flags = ["launch", "--size", "tiny", "--source", corpus, "--device", "tpu"]
    clanker(*flags, cwd=tmp_path).refused("this machine has none")
    assert not (tmp_path / "data").exists()


def test_a_box_with_a_tpu_uses_it_and_says_if_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_PCI_DEVICES", tmp_path)
    for name, model in (("network", "0x0042"), ("chip", "0x0063")):
        assert not probe.has_tpu()
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x1ae0\n")
        (tmp_path / name / "device").write_text(f"{model}\n")
    assert probe.choose_device("08b", None, probe.Gpus(1, "TPU v5 lite", chips=8)) == "xla"
    with pytest.raises(UsageError, match="lack its libtpu"):  # here JAX finds a CPU
        probe.choose_device("tiny", None, probe.probe())


def test_plan_says_what_fits_and_how_many_weeks_it_takes():
    kaggle = clanker(
        "plan", "--gpu", "TPU-v5e-8", "--size", "08b", "--budget-hours", 40, "--json"
    ).json()
    assert kaggle["fits"] and 2 < kaggle["quota_weeks"] < 2.1 and kaggle["sessions"] == 5
    colab = clanker("plan", "--gpu", "tpu v5e-1", "--json").json()
    assert {each["size"]: each["fits"] for each in colab["sizes"]} == {
        "base": True,
        "08b": False,
        "large": False,
    }
    assert "--device tpu --size base" in clanker("plan", "--gpu", "TPU-v5e-1").ok().out
    clanker("plan", "--gpu", "TPU-v4").refused("TPU-v5e-8")
    clanker("plan", "--gpu", "TPU-v5e-8", "--dollars", 5).refused("--budget-hours")


def test_a_tpu_refuses_what_cannot_fit_or_would_waste_its_quota(corpus, tmp_path):
    def on_tpu(chips, *flags):
        found = f"probe.Gpus(1, 'TPU v5 lite', chips={chips})"
        hook = "from clanker.devices import probe; from clanker.launch import launcher\n"
        hook += f"launcher.probe = lambda asked: {found}"
        return clanker("launch", "--source", corpus, *flags, cwd=tmp_path, hook=hook)

    on_tpu(1, "--size", "08b").refused("GiB of each chip", "TPU-v5e-1")
    on_tpu(8, "--ranks", 2).refused("leave --ranks out")
    assert not (tmp_path / "data").exists()
    small = [*SHAPE, "--size", "base", "--vocab-size", 300]
    on_tpu(8, *small).refused("on 8 x TPU-v5e", "would pass over this data")


@pytest.mark.slow
def test_a_step_that_finds_no_room_when_it_first_runs_is_recomputed(train, run, tmp_path):
    full = "raise module.jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: hbm')"
    body = f"if calls == 1: args[0]._state = None; {full}"
    hook = before_call("clanker.training.engines.xla.engine:XlaEngine._run", body)
    train = [*train, "--recipe", "plain", "--steps", 3]
    assert "with recomputation" in on_chips(4, *train, hook=hook).ok().err
    clanker(*train, "--ckpt-dir", twin := tmp_path / "twin").ok()
    assert dict(logged(run)) == pytest.approx(dict(logged(twin)), rel=1e-4)
