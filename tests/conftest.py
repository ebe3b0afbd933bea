import gc
import json
import logging
import os
import shutil
import signal
import sys

import pytest
from filelock import FileLock

from tests.support import commands, forks
from tests.support.commands import QUICK, SHAPE, clanker
from tests.support.fork_server import start_servers
from tests.support.hub import Hub

# A shell's background job ignores SIGINT, and so would every child that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    """This file imports no torch at its top, since the workers start only after it is read."""
    start_servers()


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a timeout or for a child."""
    return (yield) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports millions of objects that stay, so the garbage collector skips them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    import torch

    torch.set_num_threads(1)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    # The long scenarios stop and kill a command's own children, so those start afresh.
    commands.fork_children = not {"slow", "network"} & {mark.name for mark in item.iter_markers()}


@pytest.fixture(autouse=True)
def _isolation(monkeypatch):
    for name in list(os.environ):
        if name.startswith("CLANKER_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(logging.getLogger("clanker"), "propagate", True)
    of_fixtures = set(forks.running)
    yield
    for fork in forks.running - of_fixtures:  # of a test that failed
        fork.kill()


@pytest.fixture
def forked_children(monkeypatch):
    """The processes that the product starts from the test's own are forks, as a command's are."""
    monkeypatch.setattr(sys, "executable", forks.python())


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a folder that all workers share. The first to ask for it has `make` fill it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def folder(name, make):
        path, done = root / f"shared-{name}", root / f"shared-{name}.done"
        with FileLock(root / f"shared-{name}.lock"):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir()
                make(path)
                done.touch()
        return path

    return folder


@pytest.fixture(scope="session")
def corpus(made_once):
    from tests.support.runs import documents, write_jsonl

    def write(folder):
        write_jsonl(folder / "corpus.jsonl", documents())

    return made_once("corpus", write) / "corpus.jsonl"


@pytest.fixture(scope="session")
def data(made_once, corpus):
    def prepare(folder):
        clanker("prep", "--out-dir", folder / "data", "--source", corpus, "--vocab-size", 300).ok()

    return made_once("data", prepare) / "data"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(data, run):
    """The command for 20 steps of a very small model. A later flag overrides an earlier one."""
    return ["train", "--data-dir", data, "--ckpt-dir", run, *QUICK, "--steps", 20]


@pytest.fixture(scope="session")
def twin(made_once, data):
    """That run, uninterrupted."""

    def train(folder):
        flags = ["--data-dir", data, *QUICK, "--steps", 20]
        clanker("train", "--ckpt-dir", folder / "run", *flags).ok()

    return made_once("twin", train) / "run"


@pytest.fixture(scope="session")
def _trained(made_once, data):
    shape = [*SHAPE, "--d-model", 64, "--n-layers", 2, "--n-kv-heads", 1, "--batch", 8]
    flags = ["--data-dir", data, *shape, "--steps", 200, "--val-every", 50]

    def train(folder):
        clanker("train", "--ckpt-dir", folder / "trained", *flags).ok()

    return made_once("trained", train) / "trained"


@pytest.fixture
def trained(_trained, tmp_path):
    """A run that has learned the corpus's grammar."""
    return shutil.copytree(_trained, tmp_path / "trained")


@pytest.fixture
def hub(tmp_path_factory):
    server = Hub(tmp_path_factory.mktemp("hub"))
    yield server
    server.close()


@pytest.fixture(scope="session")
def chat_run(made_once):
    """A block model, trained from scratch to tell where each animal of HOMES lives."""
    from tests.support.runs import conversations

    shape = [*QUICK, "--d-model", 64, "--n-layers", 2, "--seq-len", 96, "--rope-scale", 1]
    flags = ["--source", "talks.jsonl", "--vocab-size", 330, "--recipe", "blocks", "--steps", 250]

    def train(folder):
        lines = [json.dumps({"messages": messages}) for messages in conversations()]
        (folder / "talks.jsonl").write_text("\n".join(lines))
        clanker("launch", *shape, *flags, "--run", "homes", cwd=folder).ok()

    return made_once("chat", train) / "checkpoints/homes"


@pytest.fixture(scope="session")
def facts_run(made_once):
    """A model that attends both ways, and knows the colour of each thing of COLOURS."""
    from tests.support.runs import facts, write_jsonl

    shape = [*QUICK, "--d-model", 64, "--n-layers", 2, "--seq-len", 64, "--rope-scale", 1]
    flags = ["--source", "facts.jsonl", "--vocab-size", 330, "--batch", 12, "--steps", 300]

    def train(folder):
        write_jsonl(folder / "facts.jsonl", facts())
        clanker("launch", *shape, *flags, "--run", "facts", cwd=folder).ok()

    return made_once("facts", train) / "checkpoints/facts"
