"""A run's data is lost, damaged or renamed. Its tokens' fingerprint decides."""

import shutil

import pytest

from clanker.data.folder import DataFolder
from tests.prep.test_datasets import jsonl, turns
from tests.support.commands import QUICK, clanker
from tests.support.runs import documents, flip_a_byte, write_jsonl


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "text").mkdir()
    write_jsonl(tmp_path / "text/a.jsonl", documents(60))

    def run(*flags):
        own = [*QUICK, "--run", "mine", "--vocab-size", 300, "--steps", 2, "--prepare-only"]
        return clanker("launch", *own, *flags, cwd=tmp_path)

    return run


def folders(tmp_path):
    return [DataFolder.open(path) for path in sorted((tmp_path / "data").iterdir())]


@pytest.mark.parametrize("lost", [True, False])
@pytest.mark.parametrize(("old", "new"), [("text/a.jsonl", "text/b.jsonl"), ("text", "./text")])
def test_a_renamed_source_is_the_same_source(launch, tmp_path, old, new, lost):
    launch("--source", old).ok()
    (made,) = folders(tmp_path)
    (tmp_path / "text/a.jsonl").rename(tmp_path / "text/b.jsonl")
    if lost:
        shutil.rmtree(tmp_path / "data")
    assert ("Rebuilding" in launch("--source", new).ok().err) == lost
    assert [folder.meta.fingerprint for folder in folders(tmp_path)] == [made.meta.fingerprint]


def test_changed_text_is_refused_and_leaves_nothing_behind(launch, tmp_path):
    launch("--source", "text").ok()
    shutil.rmtree(tmp_path / "data")
    write_jsonl(tmp_path / "text/a.jsonl", documents(61))
    launch().refused("does not give the tokens")
    assert folders(tmp_path) == []
    shutil.rmtree(tmp_path / "text")
    launch().refused("not on this machine")


def test_a_damaged_shard_is_rebuilt_from_its_source(launch, tmp_path):
    records = ({"messages": turns("Well?", answer)} for answer in documents(60))
    (tmp_path / "text/talks.jsonl").write_text(jsonl(records))
    launch("--source", "text").ok()
    (made,) = folders(tmp_path)
    flip_a_byte(made.path / "train-00000.safetensors")
    (made.path / "chat.json").unlink()
    assert "is being rebuilt" in launch().ok().err
    assert folders(tmp_path) == [made]
    made.verify()
