"""Every kind of model that release f3131dd wrote opens, resumes and answers as it did then."""

import json
import re
import shutil

import pytest

from tests.formats.record import PARENT_REPO, REPO, SWEEP, ask, files_in, serving
from tests.formats.releases import Release
from tests.support.commands import clanker

RELEASE = Release("f3131dd")
RECORDED = RELEASE.recorded
# A converted run names its parent's folder, which has moved since.
MOVED = {"converted": ["--init-from", "parent"]}
# These follow the clock or the way of decoding, or are wording.
FREE_TO_CHANGE = {"created", "message", "passes"}


@pytest.fixture
def work(tmp_path):
    return shutil.copytree(RELEASE.path, tmp_path / "work")


def assert_holds(now, then, where=""):
    """`now` has all that `then` has, and may have more fields."""
    if isinstance(then, dict):
        assert now.keys() >= then.keys(), where
        for key, value in then.items():
            if key in FREE_TO_CHANGE and not isinstance(value, dict):
                assert type(now[key]) is type(value), f"{where}/{key}"
            else:
                assert_holds(now[key], value, f"{where}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, (ours, theirs) in enumerate(zip(now, then, strict=True)):
            assert_holds(ours, theirs, f"{where}/{index}")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=1e-3, abs=1e-4), where
    else:
        assert now == then, where


@pytest.mark.parametrize("name", ["default", "blocks", "causal", "converted", "chat"])
def test_a_half_finished_run_ends_like_its_twin(work, name):
    data = "talks" if name == "chat" else "tokens"
    flags = ["--ckpt-dir", name, "--data-dir", data, "--device", "cpu", *MOVED.get(name, [])]
    assert "from step 6" in clanker("train", *flags, cwd=work).ok().err
    RELEASE.assert_ends_like_its_twin(work / name, name)
    RELEASE.assert_metrics_keep_their_fields(work / name)


def test_lost_conversations_are_rebuilt_from_their_text(work):
    shutil.rmtree(work / "talks")
    flags = ["--runs-root", ".", "--run", "chat", "--source", "talks.jsonl", "--device", "cpu"]
    assert "Rebuilding" in clanker("launch", *flags, cwd=work).ok().err
    RELEASE.assert_ends_like_its_twin(work / "chat", "chat")


def test_an_adapters_mirror_goes_on_from_an_empty_disk(hub, tmp_path):
    hub.add_repo(REPO, files_in(RELEASE.path / "mirror"))
    hub.add_repo(PARENT_REPO, files_in(RELEASE.path / "parent"))
    flags = ["--hf-repo", REPO, "--device", "cpu"]
    assert "from step 18" in clanker("launch", *flags, env=hub.env(), cwd=tmp_path).ok().err
    RELEASE.assert_ends_like_its_twin(tmp_path / "checkpoints/mirrored", "mirrored")
    assert hub.steps(REPO)[-2:] == [18, 30]


def printed(command, work):
    if "converted" in command.split():
        flags = ["--ckpt-dir", "converted", "--data-dir", "tokens", "--stop-at-step", 6]
        clanker("train", *flags, *MOVED["converted"], cwd=work).ok()
    return clanker(*command.split(), "--json", cwd=work).json_lines()[0]


@pytest.mark.parametrize("command", RECORDED["json_values"])
def test_scores_and_greedy_text_are_as_they_were(work, command):
    assert_holds(printed(command, work), RECORDED["json_values"][command])


@pytest.mark.parametrize("command", RECORDED["json_fields"])
def test_json_keeps_its_fields(work, command):
    assert printed(command, work).keys() >= set(RECORDED["json_fields"][command])


def test_a_finished_sweep_gives_its_verdict_again_and_takes_another_pilot(work):
    metrics = {path: path.read_bytes() for path in work.glob("checkpoints/*/metrics.jsonl")}
    assert_holds(clanker(*SWEEP, "--lr-scale", "0.1,1", cwd=work).json(), RECORDED["sweep"])
    wider = clanker(*SWEEP, "--lr-scale", "0.01,0.1,1", cwd=work).json()
    assert (wider["winner"], len(wider["pilots"])) == (RECORDED["sweep"]["winner"], 4)
    assert metrics == {path: path.read_bytes() for path in metrics} and len(metrics) == 3


def test_the_server_answers_every_route_as_it_did(work):
    def without_ids(reply):
        return json.loads(re.sub(r"cmpl-[0-9a-f]{32}", "cmpl-", json.dumps(reply)))

    with serving("chat-export", work) as address:
        for name, then in RECORDED["routes"].items():
            now = {"request": then["request"], **ask(address, **then["request"])}
            assert_holds(without_ids(now), without_ids(then), name)
