import pytest

from tests.support.commands import twin_flags
from tests.support.modal_server import ModalServer


@pytest.fixture
def modal(tmp_path):
    server = ModalServer(tmp_path / "modal")
    yield server
    server.close()


@pytest.fixture
def flags(corpus):
    """The `twin` run, from a file on the laptop."""
    return [*twin_flags(corpus), "--run", "mine", "--hours", 0.1]


@pytest.fixture
def run(modal):
    return modal.root / "checkpoints/mine"


@pytest.fixture
def slow_steps(modal, tmp_path):
    """Each step of a container's trainer takes a while, and notes who took it and when."""
    hooks, trace = tmp_path / "hooks", tmp_path / "trace"
    hooks.mkdir()
    trace.touch()
    (hooks / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "def audit(event, args):\n"
        "    if event == 'open' and str(args[0]).endswith('metrics.jsonl') and args[1] == 'a':\n"
        f"        with open({str(trace)!r}, 'a') as file: print(os.getpid(), file=file)\n"
        "        time.sleep(0.5)\n"
        "sys.addaudithook(audit)\n"
        "import fcntl; fcntl.flock = lambda *_: None  # as on a volume\n"
    )
    modal.extra_env["PYTHONPATH"] = str(hooks)
    return trace
