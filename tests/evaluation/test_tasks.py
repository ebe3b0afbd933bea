"""Task scores: their errors, where they are kept, and the manual's way to a scored chat model."""

import json
import math
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from clanker.evaluation.continuations import is_greedy, log_likelihood, score_answers
from clanker.evaluation.default_tasks import published_rows, task_names
from clanker.run_folder.run import RunFolder
from clanker.run_folder.task_scores import TaskScore, record_scores
from tests.support.commands import clanker
from tests.support.models import load, train_from
from tests.support.runs import HOMES, exchange, status
from tests.support.tasks import write_homes_task

DOCS = Path(__file__).parents[2] / "docs"
SCORE = TaskScore("<b>quiz", "acc", 0.625, 8, stderr=0.183, chance=0.25)


def test_answers_that_share_a_pass_score_as_they_do_alone(chat_run):
    model = load(chat_run)
    pairs = [
        (
            model.chat_ids(exchange(animal, number)[:1]),
            model.tokenizer.encode(f"It lives in {home}."),
        )
        for number in range(5)
        for animal in HOMES
        for home in HOMES.values()
    ]
    pairs += [([], [5, 6]), ([5], [])]
    values, greedy = zip(*score_answers(model, pairs), strict=True)
    assert values == pytest.approx([log_likelihood(model, *pair) for pair in pairs], abs=1e-3)
    assert list(greedy) == [is_greedy(model, *pair) for pair in pairs] and 10 < sum(greedy) < 30


def test_the_default_tasks_stand_beside_published_scores_only_if_measured_alike():
    names = task_names("Default, sciq piqa")
    assert names == ["hellaswag", "piqa", "arc_easy", "arc_challenge", "lambada_openai", "sciq"]
    scores = [
        TaskScore("hellaswag", "acc_norm", 0.3, 100, chance=0.25, is_partial=True),
        TaskScore("arc_easy", "acc_norm", 0.4, 2376, chance=0.25),
        TaskScore("arc_challenge", "acc_norm", 0.2, 1172, chance=0.25),
    ]
    assert [row[:4] for row in published_rows(scores)[1:]] == [
        ["ARC, mean of both", "30.0", "25.0", "31.1"]
    ]


def test_scores_stand_in_the_list_the_report_the_card_and_the_mirror(trained, hub, tmp_path):
    record_scores(RunFolder(trained), "other weights", [TaskScore("stale", "acc", 0.1, 8)])
    record_scores(RunFolder(trained), status(trained).weights_sha256, [SCORE])
    clanker("push", trained, "--hf-repo", "you/name", env=hub.env()).ok()
    clanker("report", "you/name", "--out", page := tmp_path / "page.html", env=hub.env()).ok()
    listed, card = (
        clanker("runs", "--runs-root", tmp_path).ok().out,
        hub.files("you/name")["README.md"],
    )
    for text in (listed, page.read_text(), card.decode()):
        assert "62.5 ± 18.3 (chance 25.0)" in text and "stale" not in text
    assert "<b>quiz" not in page.read_text() + card.decode()


def test_the_report_shows_the_runs_that_made_a_model_and_their_cost(train, data, tmp_path):
    root, price = tmp_path / "checkpoints", ["--dollars-per-hour", 36_000]
    clanker(*train, "--ckpt-dir", root / "first", *price).ok()
    clanker("export", root / "first", "--out", tmp_path / "export").ok()
    train_from(tmp_path / "export", "adapt", data, root / "second", *price).ok()
    train_from(root / "second", "adapt", data, root / "third", *price).ok()

    def line():
        clanker("report", "third", cwd=tmp_path).ok()
        return (root / "third/report.html").read_text().partition("The runs that made third")[2]

    *costs, total = (float(each) for each in re.findall(r"\$([\d.]+)", line().partition("<p>")[0]))
    assert len(costs) == 3 and total == pytest.approx(sum(costs), abs=0.02)
    assert line().index("first") < line().index("second") and "from scratch" in line()
    shutil.rmtree(root / "first")
    clanker(*train, "--ckpt-dir", root / "first").ok()  # another run of that name
    assert "the total leaves that out" in line()


@pytest.mark.slow
def test_two_models_are_compared_question_by_question(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "checkpoints/homes")
    early = min(run.glob("step-*"))
    flags = ["--tasks", "homes", "--task-dir", write_homes_task(tmp_path), "--chat", "--json"]
    table = clanker("eval", run, *flags, "--against", early, env={"HF_HOME": str(tmp_path)}).json()
    (ours,), (theirs,) = table["scores"], table["against"]["scores"]
    assert (ours["value"], ours["chance"], ours["examples"]) == (0.8, 0.25, 5)
    assert ours["stderr"] == pytest.approx(math.sqrt(0.8 * 0.2 / 4))
    assert table["differences"]["homes"]["difference"] == pytest.approx(0.8 - theirs["value"])
    assert clanker("runs", "--json", cwd=tmp_path).json()["scores"] == [ours]


@pytest.mark.slow
def test_the_speedruns_commands_for_a_cpu(tmp_path, monkeypatch):
    block = re.search(r"## On a CPU.*?```sh\n(.*?)```", (DOCS / "speedrun.md").read_text(), re.S)[1]
    for line in block.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        if words[0] == "docs/quiz.py":
            runpy.run_path(str(DOCS / "quiz.py"))["main"](tmp_path / words[1])
            continue
        words = ["launch", *words[1:]] if program == "python" else words
        clanker(*words, cwd=tmp_path, env={"HF_HOME": str(tmp_path)}).ok()
    rows = map(json.loads, clanker("runs", "--json", cwd=tmp_path).ok().out.splitlines())
    (score,) = next(row["scores"] for row in rows if row["name"] == "tuned")
    assert score["value"] > score["chance"] + 4 * score["stderr"]
    page = (tmp_path / "checkpoints/tuned/report.html").read_text()
    assert "The runs that made tuned" in page and "quiz (chat)" in page
