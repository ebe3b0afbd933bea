"""A parent is known by the hash of its weights, and not by the name of its folder."""

import shutil

import pytest

import clanker as api
from clanker.errors import UsageError
from tests.support.commands import clanker
from tests.support.models import make_parent, train_from

ANOTHER = "another model than the parent"


@pytest.mark.parametrize("recipe", ["convert", "blocks"])
def test_a_renamed_parent_is_taken_and_another_of_its_name_is_not(recipe, data, run, tmp_path):
    make_parent(first := tmp_path / "parent", data)
    train_from(first, recipe, data, run, "--stop-at-step", 1).ok()
    renamed = first.rename(tmp_path / "renamed")
    for namesake in (tmp_path / "other/parent", first):
        make_parent(namesake, data, initializer_range=0.1)
        train_from(namesake, recipe, data, run).refused(ANOTHER)
    assert "from step 1" in train_from(renamed, recipe, data, run).ok().err
    api.load(run)


def test_the_first_command_resumes_a_run_that_needs_its_parent_no_more(data, run, tmp_path):
    make_parent(parent := tmp_path / "parent", data)
    train_from(parent, "causal", data, run, "--stop-at-step", 1).ok()
    shutil.rmtree(parent)
    train_from(tmp_path / "mistyped", "causal", data, run).refused("mistyped")
    assert "from step 1" in train_from(parent, "causal", data, run).ok().err


def test_a_published_adapter_is_told_where_its_parent_is(data, run, hub, tmp_path):
    make_parent(parent := tmp_path / "parent", data)
    make_parent(other := tmp_path / "other", data, initializer_range=0.1)
    flags = ["--hf-repo", "you/child", "--recipe", "convert", "--size", "tiny", "--steps", 2]
    folders = ["--data-dir", data, "--ckpt-dir", run, "--init-from", parent]
    clanker("train", *folders, *flags, "--val-every", 0, env=hub.env()).ok()
    sample = ["sample", "you/child", "--prompt", "A", "--max-new-tokens", 4, "--json"]
    (expected,) = api.load(run).generate("A", max_new_tokens=4)
    moved = parent.rename(tmp_path / "moved")

    clanker(*sample, env=hub.env()).refused("--parent")
    clanker(*sample, "--parent", other, env=hub.env()).refused(ANOTHER)
    assert clanker(*sample, "--parent", moved, env=hub.env()).json()["text"] == "A" + expected
    out = tmp_path / "out"
    clanker("export", "you/child", "--parent", moved, "--out", out, env=hub.env()).ok()
    for model in (api.load(out), api.load(run, parent=moved)):
        assert model.generate("A", max_new_tokens=4) == [expected]
    with pytest.raises(UsageError, match="has all its weights"):
        api.load(out, parent=moved)
