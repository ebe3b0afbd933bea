"""What release 0.1.0 wrote still opens, and resumes as it would have then."""

import json
import shutil

import pytest

from tests.formats.record import files_in
from tests.formats.releases import Release
from tests.support.commands import clanker

RELEASE = Release("0.1.0")
RECORDED = RELEASE.recorded


@pytest.fixture
def work(tmp_path):
    return shutil.copytree(RELEASE.path, tmp_path / "work")


@pytest.mark.parametrize(("name", "step"), [("default", 3), ("adapted", 6)])
def test_a_half_finished_run_ends_like_its_twin(work, name, step):
    flags = ["--ckpt-dir", name, "--data-dir", "tokens", "--device", "cpu"]
    assert f"from step {step}" in clanker("train", *flags, cwd=work).ok().err
    RELEASE.assert_ends_like_its_twin(work / name, name)
    RELEASE.assert_metrics_keep_their_fields(work / name)


def test_a_mirror_goes_on_from_an_empty_disk(hub, tmp_path):
    hub.add_repo("you/name", files_in(RELEASE.path / "mirror"))
    flags = ["--hf-repo", "you/name", "--device", "cpu"]
    assert "from step 18" in clanker("launch", *flags, env=hub.env(), cwd=tmp_path).ok().err
    RELEASE.assert_ends_like_its_twin(tmp_path / "checkpoints/mirrored", "mirrored")
    assert hub.steps("you/name") == [15, 18, 30]
    assert json.loads(hub.files("you/name")["config.json"])["is_causal"] is False


def test_an_export_scores_as_it_did(work):
    scores = clanker("eval", "export", "--data-dir", "tokens", "--json", cwd=work).json()
    assert scores["nelbo"] == pytest.approx(RECORDED["export_nelbo"], rel=1e-3)


def test_a_run_whose_tokens_are_lost_rebuilds_them_from_its_text(work):
    shutil.rmtree(work / "tokens")
    flags = ["--runs-root", ".", "--run", "default", "--source", "corpus.jsonl", "--device", "cpu"]
    assert "Rebuilding" in clanker("launch", *flags, cwd=work).ok().err
    RELEASE.assert_ends_like_its_twin(work / "default", "default")


@pytest.mark.parametrize("command", RECORDED["json_fields"])
def test_json_keeps_its_fields(work, command):
    printed = clanker(*command.split(), "--json", cwd=work).json_lines()[0]
    assert printed.keys() >= set(RECORDED["json_fields"][command])


def test_the_samplers_own_variable_outranks_the_one_it_shares_with_the_budget(work):
    def sample(*flags, **env):
        return clanker("sample", "export", "--max-new-tokens", 16, *flags, cwd=work, env=env).ok()

    one, many = sample("--steps", 1), sample("--steps", 16)
    assert one.out != many.out and "environment" not in one.err
    shared, own = sample(CLANKER_STEPS="1"), sample(CLANKER_STEPS="1", CLANKER_SAMPLE_STEPS="16")
    assert (shared.out, own.out) == (one.out, many.out)
    assert "--steps comes from the environment: CLANKER_STEPS=1" in shared.err
    assert "--steps comes from the environment: CLANKER_SAMPLE_STEPS=16" in own.err
