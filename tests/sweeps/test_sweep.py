import os
import re
import shutil
import signal
from dataclasses import replace

import pytest

from clanker.data.options import PrepOptions
from clanker.errors import ClankerError, UsageError
from clanker.launch.data import new_options
from clanker.launch.options import LaunchOptions
from clanker.monitoring.report import render
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.run_control.reader import FolderReader
from clanker.run_control.view import RunView
from clanker.run_folder.run import RunFolder
from clanker.sweeps.pilots import SweepOptions, plan_pilots
from clanker.sweeps.ranking import verdict
from clanker.sweeps.sweep import Sweep
from tests.support.commands import SHAPE, Command, clanker
from tests.support.faults import descendants
from tests.support.runs import status, steps_on_disk


def pilots_of(*scales, assignments=(), **prep):
    return plan_pilots(LaunchOptions(prep=PrepOptions(**prep)), SweepOptions(scales, assignments))


class Scripted:
    """Finishes each pilot at once for a dollar, with the bound that its learning rate is given."""

    def __init__(self, twin, bounds, seed_shift=0.0):
        self.template, self.bounds = FolderReader(RunFolder(twin)).view(), bounds
        self.seed_shift, self.views, self.limits = seed_shift, {}, []

    def view(self, name):
        return self.views.get(name)

    def has_limit(self, name):
        return any(self.limits)

    def can_afford(self, options, balance):
        return balance.limit - balance.spent >= 1

    def train(self, options, max_dollars):
        recipe = new_recipe(options.train.recipe)
        bound = self.bounds[recipe.optimizer.lr_scale or 1]
        score = (bound or 0.1) + self.seed_shift * recipe.seed
        event = {"event": "validation", "step": 20, "val_nelbo": score, "val_groups": [score] * 4}
        event["time"] = self.template.events[-1]["time"]
        divergences = 0 if bound else 4
        state = replace(
            self.template.status, name=options.run, divergences=divergences, budget="200 steps"
        )
        state = replace(state, tokens=200 * recipe.batch)
        data = replace(self.template.record.data, options=new_options(recipe, options.prep))
        record = replace(self.template.record, budget=options.train.budget.chosen(), data=data)
        session = {"event": "session", "step": 0, "ranks": 1, "dollars_per_hour": 1}
        events = [self.template.events[0] | session, event]
        self.views[options.run] = RunView(state, events, recipe, 1.0, record)
        self.limits.append(max_dollars)
        if divergences:
            raise ClankerError("It diverged.")


def test_pilots_are_every_combination_and_keep_their_names_when_values_are_added():
    pilots = pilots_of(
        "1, 2", "2.0", assignments=("optimizer.betas=[0.8,0.9],[0.9,0.95]", "batch=2")
    )
    recipes = [new_recipe(pilot.options.train.recipe) for pilot in pilots]
    found = {(r.optimizer.lr_scale, r.optimizer.betas[0], r.batch) for r in recipes}
    assert len(pilots) == 4 and found == {(1, 0.8, 2), (1, 0.9, 2), (2, 0.8, 2), (2, 0.9, 2)}
    assert len({pilot.name for pilot in pilots}) == 4
    assert {p.name for p in pilots_of("1,2")} < {p.name for p in pilots_of("0.5,1.0,2e0")}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lr-scale", "1"], "two or more values"),
        (["--lr-scale", "1,fast"], "must be a finite number"),
        (["--lr-scale", "1,0"], "must be above 0"),
        (["--set", "data.vocab_size=300,400"], "share their data"),
        (["--lr-scale", ",".join(map(str, range(1, 100)))], "64 at most"),
        (["--lr-scale", "1,2", "--hf-repo", "me/x"], "Leave --hf-repo out"),
        (["--lr-scale", "1,2", "--max-dollars", "1"], "--dollars-per-hour"),
    ],
)
def test_a_wrong_sweep_is_refused_before_its_first_pilot(flags, words, tmp_path):
    clanker("sweep", *SHAPE, *flags, cwd=tmp_path).refused(words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("seed_shift", "clear"), [(0.01, True), (-0.08, False)])
def test_the_lead_is_held_against_another_seed_and_a_diverged_pilot_cannot_win(
    twin, tmp_path, seed_shift, clear
):
    trainer = Scripted(twin, {1: 3.1, 2: 3.0, 4: None}, seed_shift)
    outcome = Sweep(pilots_of("4,1,2"), trainer, None).run(tmp_path / "report.html")
    table = outcome.as_table()
    assert (table["winner"][-2:], table["clear"], table["complete"]) == ("-2", clear, True)
    assert table["flags"] == ["--lr-scale", "2" if clear else "1"]
    assert (table["lead"], table["noise"]) == pytest.approx((0.1, abs(seed_shift)))
    assert "edge" not in str(outcome) and "after diverging" in str(outcome)


def test_one_cap_holds_for_all_pilots_across_commands(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0, 4: 2.9}), tmp_path / "report.html"
    outcome = Sweep(pilots_of("1,2,4"), trainer, 2.5).run(report)
    assert "$2.00 of $2.50 is spent" in str(outcome.stopped_by)
    assert "2 of its 3 pilots" in str(outcome) and "So far" in str(outcome)
    assert not outcome.is_complete and "same command" not in str(outcome)
    outcome = Sweep(pilots_of("1,2,4"), trainer, 10).run(report)
    assert trainer.limits == [2.5, 1.5, 8, 7] and "Try a higher one" in str(outcome)


@pytest.mark.slow
def test_a_sweep_that_the_cap_cuts_short_says_so_and_pays_for_no_refusal(corpus, tmp_path):
    flags = [*SHAPE, "--source", corpus, "--vocab-size", 300, "--steps", 10**6]
    sweep = ["sweep", *flags, "--lr-scale", "0.5,1", "--dollars-per-hour", 360, "--max-dollars", 3]
    # A busy machine keeps more time in reserve, which may leave enough for another session.
    sessions = (clanker(*sweep, cwd=tmp_path) for _ in range(5))
    first, again = next(each for each in sessions if each.code), next(sessions)
    assert first.code == again.code == 2 and "of $3.00" in first.err and "Pilot" not in again.err
    clanker(*sweep[:-2], cwd=tmp_path).refused("Give --max-dollars again")
    assert first.out == again.out and "same command" not in first.out + first.err


def test_a_lone_survivor_is_not_called_an_edge_and_the_report_shows_the_divergence(twin, tmp_path):
    outcome = Sweep(pilots_of("1,4"), Scripted(twin, {1: 3, 4: None}), None).run(
        tmp_path / "r.html"
    )
    assert "between it and" in str(outcome) and "edge" not in str(outcome)
    assert "after diverging" in outcome.report.read_text()


def test_a_finished_pilot_with_other_options_is_not_counted(twin, tmp_path):
    trainer = Scripted(twin, {1: 3.1, 2: 3.0})
    Sweep(pilots_of("1,2"), trainer, None).run(tmp_path / "report.html")
    changed = Sweep(pilots_of("1,2", assignments=("batch=3",)), trainer, None)
    with pytest.raises(UsageError, match=r"batch is 3, but the earlier pilot .* --run"):
        changed.run(tmp_path / "report.html")
    trainer.views = {name: view for name, view in trainer.views.items() if "again" in name}
    changed = Sweep(pilots_of("1,2", assignments=("batch=3",)), trainer, None)
    with pytest.raises(UsageError, match=r"batch is 3, but the earlier pilot \S+-again"):
        changed.run(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"assignments": ("batch=3",)}, r"batch is \d+, but .* has 3,"),
        ({"assignments": ("optimizer.weight_decay=0.3",)}, "optimizer.weight_decay is .* has 0.3,"),
        ({"vocab_size": 320}, "--vocab-size is .* has 320,"),
        ({"source": ("hf:them/text",)}, "--source is .* has hf:them/text,"),
        ({"text_field": ("body",)}, "--text-field is none, .* has body,"),
        ({"scale": 0.5}, "--scale is .* has 0.5,"),
    ],
)
def test_no_pilot_begins_without_an_option_that_the_earlier_ones_had(
    twin, tmp_path, options, words
):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0, 4: 2.9}), tmp_path / "report.html"
    Sweep(pilots_of("1,2", **options), trainer, None).run(report)
    assert Sweep(pilots_of("1,2"), trainer, None).run(report).is_complete
    assert re.search(words, str(Sweep(pilots_of("1,2,4"), trainer, None).run(report).stopped_by))
    assert len(trainer.limits) == 3
    assert Sweep(pilots_of("1,2,4", **options), trainer, None).run(report).is_complete


def test_pilots_that_differ_among_themselves_are_named_whatever_the_command_gives(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0, 4: 2.9, 8: 2.8}), tmp_path / "report.html"
    Sweep(pilots_of("1,2", assignments=("batch=3",)), trainer, None).run(report)
    Sweep(pilots_of("4,8", assignments=("batch=5",)), trainer, None).run(report)
    for assignments in ((), ("batch=3",), ("batch=5",)):
        with pytest.raises(UsageError, match=r"scale-1 and \S+scale-4 differ in batch.* Delete"):
            Sweep(pilots_of("1,2,4", assignments=assignments), trainer, None).run(report)


def test_a_forgotten_cap_is_asked_for_only_if_there_is_more_to_train(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0}), tmp_path / "report.html"
    capped = Sweep(pilots_of("1,2"), trainer, 2.5).run(report)
    assert "the winner has yet to run with another seed" in str(capped)
    outcome = Sweep(pilots_of("1,2"), trainer, None).run(report)
    assert "Give --max-dollars again" in str(outcome.stopped_by) and len(trainer.limits) == 2
    assert "same command" not in str(outcome)
    Sweep(pilots_of("1,2"), trainer, 5).run(report)
    assert Sweep(pilots_of("1,2"), trainer, None).run(report).is_complete


def test_the_verdict_owns_up_to_unequal_tokens_unpriced_pilots_and_a_small_lead(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.0, 2: 3.00014}), tmp_path / "report.html"
    said = str(Sweep(pilots_of(assignments=("batch=2,4",)), trainer, None).run(report))
    assert "saw 400 to 800 tokens" in said and "no price" not in said
    said = str(Sweep(pilots_of("1,2"), trainer, None).run(report))
    assert "by 0.00014" in said and "these pilots saw" not in said
    name = pilots_of("1,2")[0].name
    trainer.views[name] = replace(trainer.views[name], dollars=None)
    assert "$2.00, not counting" in str(Sweep(pilots_of("1,2"), trainer, None).run(report))


def test_fields_that_follow_from_a_varied_one_are_named_and_allowed(twin, tmp_path):
    pilots = pilots_of(assignments=("model.n_heads=8,16",))
    outcome = Sweep(pilots, Scripted(twin, {1: 3.0}), None).run(tmp_path / "report.html")
    assert outcome.is_complete and "also differ in model." in str(outcome)
    assert "model.head_dim" in outcome.as_table()["other_differences"]


@pytest.mark.parametrize(
    "varied",
    ["optimizer.betas=[0.8,0.9],[0.9,0.95]", "optimizer.weight_decay=0,0.1", "batch=2,4"],
)
def test_a_varied_field_is_never_called_another_difference(twin, tmp_path, varied):
    sweep = Sweep(pilots_of(assignments=(varied,)), Scripted(twin, {1: 3.0}), None)
    outcome = sweep.run(tmp_path / "report.html")
    assert outcome.is_complete and not outcome.other_differences


def test_a_pilot_that_turns_out_different_stops_the_sweep_before_the_next(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0, 4: 2.9, 8: 2.8}), tmp_path / "report.html"
    Sweep(pilots_of("1,2"), trainer, None).run(report)
    on_five = new_recipe(RecipeOptions(), ranks=5)
    for name, view in trainer.views.items():  # as if they had trained on five GPUs
        events = [view.events[0] | {"ranks": 5}, *view.events[1:]]
        recipe = replace(view.recipe, batch=on_five.batch, stages=on_five.stages)
        trainer.views[name] = replace(view, events=events, recipe=recipe)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"scale-1 and \S+scale-4 differ in batch"):
            Sweep(pilots_of("1,2,4,8"), trainer, None).run(report)
        assert len(trainer.limits) == 4


def test_a_pilot_on_other_data_is_never_ranked(twin, tmp_path):
    trainer, report = Scripted(twin, {1: 3.1, 2: 3.0, 4: 2.9}), tmp_path / "report.html"
    Sweep(pilots_of("1,2"), trainer, None).run(report)
    record = trainer.template.record
    other = replace(record, data=replace(record.data, fingerprint="other"))
    trainer.template = replace(trainer.template, record=other)
    with pytest.raises(UsageError, match="differ in their data"):
        Sweep(pilots_of("1,2,4"), trainer, None).run(report)
    runs = list(trainer.views.values())
    page = render(runs, verdict(runs))
    assert "their text or their tokenizers differ" in page and "is the best" not in page


@pytest.mark.slow
def test_a_changed_budget_data_or_parent_is_refused_before_anything_is_spent(corpus, tmp_path):
    text = shutil.copy(corpus, tmp_path / "corpus.jsonl")
    shape = ["sweep", *SHAPE, "--run", "pilot", "--lr-scale", "0.5,1"]
    sweep = [*shape, "--vocab-size", 300, "--steps", 4]
    first = clanker(*sweep, "--source", text, cwd=tmp_path).ok()
    held = sorted(tmp_path.glob("*/*"))
    for flags, words in [
        (["--steps", 8], "budget is 8 steps, but the earlier pilot"),
        (["--steps", 2], "budget is 2 steps, but the earlier pilot"),
        (["--vocab-size", 320], "--vocab-size is 320, but the earlier pilot"),
        (["--init-from", "them/parent"], "--init-from is them/parent, but the earlier pilot"),
        (["--source", text, "--source", corpus], "--source is"),
    ]:
        clanker(*sweep, "--lr-scale", 2, *flags, cwd=tmp_path).refused(words, "--run")
    more = [*shape, "--lr-scale", 2, "--steps", 4]
    clanker(*more, "--source", text, cwd=tmp_path).refused("--vocab-size is", "has 300")
    clanker(*more, "--vocab-size", 300, cwd=tmp_path).refused("--source is builtin")
    clanker(*shape, cwd=tmp_path).refused("budget is 200 steps", "has 4 steps")
    assert clanker(*sweep, "--source", corpus, cwd=tmp_path).ok().out == first.out  # it only moved
    text.write_text(text.read_text() + '{"text": "One more."}\n')
    clanker(*sweep, "--source", text, cwd=tmp_path).refused("has other text")
    assert sorted(tmp_path.glob("*/*")) == held


@pytest.mark.slow
def test_a_killed_sweep_goes_on_names_the_best_and_reports_why(corpus, tmp_path):
    flags = [*SHAPE, "--source", corpus, "--vocab-size", 300, "--steps", 60, "--ckpt-every", 5]
    sweep = ["sweep", *flags, "--lr-scale", "0.01,0.1,1", "--dollars-per-hour", 2, "--json"]
    runs = [tmp_path / f"checkpoints/tiny-sweep-lr_scale-{scale}" for scale in (0.01, 0.1, 1)]
    killed = Command(*sweep, cwd=tmp_path).until(lambda: steps_on_disk(runs[1]))
    for pid in [*descendants(killed.process.pid), killed.process.pid]:
        os.kill(pid, signal.SIGKILL)
    killed.wait()
    first = (runs[0] / "metrics.jsonl").read_bytes()
    result = clanker(*sweep, cwd=tmp_path).json()
    assert (result["winner"], result["clear"], len(result["pilots"])) == (runs[2].name, True, 4)
    assert result["lead"] == pytest.approx(status(runs[1]).val_nelbo - status(runs[2]).val_nelbo)
    assert (runs[0] / "metrics.jsonl").read_bytes() == first
    assert len(list(tmp_path.glob("data/*/meta.json"))) == 1
    page = (tmp_path / result["report"]).read_text()
    assert "<td>optimizer.lr_scale</td><td>0.01</td><td>0.1</td>" in page and "is the best" in page
    assert "<td>optimizer.matrix_lr" not in page


def test_ctrl_c_stops_a_sweep_and_is_not_called_an_error(corpus, tmp_path):
    flags = [*SHAPE, "--source", corpus, "--vocab-size", 300, "--steps", 10**6, "--log-every", 1]
    sweep = Command("sweep", *flags, "--lr-scale", "0.5,1", cwd=tmp_path).until_said("step 1 ")
    sweep.send(signal.SIGINT)
    result = sweep.wait()
    assert result.code == 130 and "was stopped" in result.err and "Error" not in result.err
    assert "Ctrl-C" not in result.err  # which only a terminal is told of
    assert "The same command goes on" in result.out


def test_runs_lists_state_score_and_cost_past_a_damaged_run(trained, twin, tmp_path):
    assert "no runs" in clanker("runs", cwd=tmp_path).ok().out
    for name, source in (("a", trained), ("b", twin)):
        shutil.copytree(source, tmp_path / "checkpoints" / name)
    (tmp_path / "checkpoints/c").mkdir()
    (tmp_path / "checkpoints/c/run.json").write_text("{")
    cost = '{"event":"cost","step":0,"time":1800,"started":0,"dollars_per_hour":3}\n'
    (tmp_path / "checkpoints/a/costs.jsonl").write_text(cost)
    result = clanker("runs", cwd=tmp_path).ok()
    _, first, second = result.out.splitlines()
    assert f"{status(trained).val_nelbo:.3f}" in first and first.endswith(
        "$1.50, and sessions with no price"
    )
    assert "finished" in second and "checkpoints/c" in result.err
