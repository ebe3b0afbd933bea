"""A budget in epochs, a step that suits the data, and a run beside its parent."""

import json

import pytest

import clanker as api
from clanker.data.folder import DataFolder
from clanker.data.row_order import rows_per_epoch
from clanker.evaluation.general_text import PASSAGES
from clanker.planning.parents import PARENTS
from clanker.recipe.files import read_recipe
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.step_size import DataSize, suited_to
from clanker.run_control.reader import find_run
from clanker.run_folder.beside_parent import BesideParent, Change, RightAnswers
from clanker.run_folder.run import RunFolder
from tests.support.commands import SHAPE, clanker
from tests.support.runs import HOMES, conversations, exchange, status


def step_for(data, ranks=1, **asked):
    options = RecipeOptions(**{"recipe": "blocks", "init_from": "parent"} | asked)
    recipe = new_recipe(options, ranks=ranks, source=PARENTS[0])
    recipe = new_recipe(suited_to(data, options, recipe, ranks), ranks=ranks, source=PARENTS[0])
    return recipe.batch, recipe.seq_len


def test_a_step_shrinks_to_the_data_and_cuts_no_conversation():
    assert step_for(DataSize(1e9, 700, True)) == (24, 8192)
    assert step_for(DataSize(1e6, 700, True)) == (4, 8192)
    assert step_for(DataSize(35_000, 700, True)) == (1, 1024)
    assert step_for(DataSize(35_000, 3000, True)) == (1, 4096)
    assert step_for(DataSize(3000, 50, True)) == (1, 128)
    assert step_for(DataSize(3000, 3000, False)) == (1, 1024)
    assert step_for(DataSize(35_000, 200, True), ranks=4) == (4, 256)


def test_what_was_asked_for_stays_and_so_does_a_bidirectional_models_context():
    few = DataSize(3000, 50, True)
    assert step_for(few, batch=5) == (5, 8192)
    assert step_for(few, seq_len=512) == (1, 512)
    assert step_for(few, recipe="adapt") == (1, 8192)


def test_epochs_are_passes_over_the_rows_and_can_be_raised(data, run):
    flags = ["train", "--data-dir", data, "--ckpt-dir", run, *SHAPE, "--rope-scale", 1]
    flags += ["--val-every", 0, "--batch", 50]
    clanker(*flags, "--epochs", 1, "--stop-at-step", 2).ok()
    recipe = read_recipe(run / "recipe.toml")
    rows = rows_per_epoch(DataFolder.open(data).stream("train"), recipe.seq_len)
    for epochs in (1, 2.5):
        clanker(*flags, "--epochs", epochs).ok()
        read = RunFolder(run).checkpoints()[0].record.counters.rows
        assert 0 <= read - epochs * rows < recipe.batch
        assert (status(run).state, status(run).budget) == ("finished", f"{epochs} epochs")
    clanker(*flags, "--epochs", 2, "--steps", 5).refused("Give only one")


def test_plan_gives_little_data_four_epochs_and_no_more(chat_run, tmp_path):
    lines = (json.dumps({"messages": messages}) for messages in conversations(252))
    (source := tmp_path / "talks.jsonl").write_text("\n".join(lines))
    flags = ["plan", "--init-from", chat_run, "--recipe", "blocks", "--source", source, "--json"]
    assert "--epochs 4 " in clanker(*flags).json()["command"]
    planned = clanker(*flags, "--lora-rank", 8, "--epochs", 2).json()
    assert planned["passes"] == 2 and "--epochs 2 " in planned["command"]


def test_a_run_ends_beside_its_parent_and_says_what_it_forgot(chat_run, tmp_path):
    lines = (json.dumps({"prompt": f"Count {n}.", "completion": "z" * 9}) for n in range(64))
    (tmp_path / "talks.jsonl").write_text("\n".join(lines))
    flags = ["launch", "--init-from", chat_run, "--recipe", "blocks", "--source", "talks.jsonl"]
    flags += ["--epochs", 1]
    clanker(*flags, "--stop-at-step", 3, cwd=tmp_path).ok()
    said = clanker(*flags, cwd=tmp_path).ok().out
    run = tmp_path / "checkpoints" / next((tmp_path / "checkpoints").iterdir()).name
    compared = find_run(str(run)).view().beside_parent
    assert str(compared) in said and compared.validation.rise < -1
    seq_len = read_recipe(run / "recipe.toml").seq_len
    for model, loss in ((chat_run, compared.general.parent), (run, compared.general.run)):
        exact = api.load(model).score(PASSAGES, seq_len=seq_len, max_tokens=8192).causal_nll
        assert loss == pytest.approx(exact, abs=1e-3)
    clanker("export", run, "--out", tmp_path / "out").ok()
    assert str(compared) in (tmp_path / "out/README.md").read_text()


def test_only_a_clear_rise_on_general_text_is_forgetting():
    def says(*general):
        return "forgotten much" in str(BesideParent(Change(3, 1, 0.1), Change(*general)))

    assert says(2.7, 3.2, 0.05) and not says(2.7, 2.75, 0.01) and not says(2.7, 3.2, 0.4)


def test_a_run_says_when_it_has_lost_its_parents_answers(chat_run, tmp_path):
    lines = (
        json.dumps({"prompt": exchange(animal, n)[0]["content"], "completion": "zz"})
        for animal in HOMES
        for n in range(16)
    )
    (tmp_path / "talks.jsonl").write_text("\n".join(lines))
    known = {q["content"]: a["content"].split()[-1] for q, a in map(exchange, HOMES)}
    hook = f"import clanker.training.validation as v; v.QUESTIONS = {known!r}"
    flags = ["--init-from", chat_run, "--recipe", "causal", "--source", "talks.jsonl"]
    said = clanker("launch", *flags, "--epochs", 5, cwd=tmp_path, hook=hook).ok()
    assert f"answers 0 rightly, and its parent {len(HOMES)}. So it has forgotten" in said.out
    assert "More than 4 epochs" in said.err
    assert "forgotten" not in str(RightAnswers(parent=12, run=10, asked=16))
