"""The servers behind forks.py. All workers of a test run share one of each kind.

A server makes its imports when it is first asked for a fork, and ends with whoever started it.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from tests.support import forks

ROOT = Path(__file__).resolve().parents[2]
IMPORTS = {
    "torch": [
        "torch._dynamo",  # which every rank of several imports
        "numpy.ctypeslib",
        "tomli_w",
        "clanker.cli.main",
        "clanker.cli.subcommand",
        "clanker.training.assembly",
        "clanker.launch.chain",
        "clanker.prep.prepare",
    ],
    "hub": [
        "huggingface_hub.hf_api",
        "huggingface_hub._snapshot_download",
        "huggingface_hub._commit_api",
        "httpcore2",
        "clanker.hub_client.worker",
    ],
    "modal": ["modal.cli.entry_point", "modal._output.rich", "modal.runner"],
}
# What the libraries read while they are imported. A fork reads its own settings afterwards, and an
# address that is no URL keeps whatever might not from reaching any service.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HF_ENDPOINT": "unset",
    "HF_HUB_DISABLE_PROGRESS_BARS": "0",
    "MODAL_SERVER_URL": "unset",
    "MODAL_CONFIG_PATH": "unset",
}
_USERS_OWN = ("CLANKER_", "HF_", "MODAL_", "PYTHONDONTWRITEBYTECODE")


def environment_without_the_users_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith(_USERS_OWN)}


def start_servers():
    """Unless this process, or one that started it, has."""
    if forks.FOLDER_VARIABLE in os.environ:
        return
    folder = Path(tempfile.mkdtemp(prefix="forks-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ[forks.FOLDER_VARIABLE] = str(folder)
    stand_in = shlex.join([sys.executable, "-I", "-S", forks.__file__, str(folder)])
    Path(forks.python()).write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    Path(forks.python()).chmod(0o700)
    for kind in IMPORTS:
        listener = socket.create_server(str(folder / kind), family=socket.AF_UNIX)
        with listener, (folder / "log").open("a") as log:
            server = subprocess.Popen(
                [sys.executable, "-m", __name__, kind, str(listener.fileno())],
                env=environment_without_the_users_settings() | _ENVIRONMENT,
                cwd=ROOT,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        atexit.register(server.stdin.close)


def serve(kind, listener):
    if sys.stdin in wait([listener, sys.stdin]):
        return
    gc.disable()
    for name in IMPORTS[kind]:
        with suppress(ImportError):  # a fork then imports it, or reports why it cannot
            importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page that the collector looks at
    gc.enable()
    clients = {}  # by fork
    while sys.stdin not in (
        ready := wait([listener, sys.stdin, *clients.values(), *(f.sentinel for f in clients)])
    ):
        for fork, client in list(clients.items()):
            if client in ready:  # it has gone
                fork.kill()
            if client in ready or fork.sentinel in ready:
                fork.join()
                _tell(client, fork.exitcode)
                clients.pop(fork).close()
                fork.close()
        if listener in ready:
            client, _ = listener.accept()
            with suppress(json.JSONDecodeError):  # a client that was killed while it asked
                clients[_fork_for(client, [listener, client, *clients.values()])] = client
    for fork in clients:
        fork.kill()


def _tell(client, number):
    with suppress(OSError):
        client.sendall(number.to_bytes(4, signed=True))


def _fork_for(client, sockets):
    streams = socket.recv_fds(client, 1, 3)[1]
    try:
        with client.makefile("rb") as lines:
            request = json.loads(lines.readline())
        context = multiprocessing.get_context("fork")
        fork = context.Process(target=_run, args=(sockets, streams), kwargs=request)
        fork.start()
    finally:
        for descriptor in streams:
            os.close(descriptor)
    _tell(client, fork.pid)
    return fork


def _run(sockets, streams, source, argv, env, cwd):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    for each in sockets:
        each.close()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    buffering = 1 if env.get("PYTHONUNBUFFERED") else -1
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    sys.argv = argv
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    if package := sys.modules.get("clanker"):
        package._STARTED = time.time()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    if settings := sys.modules.get("huggingface_hub.constants"):
        importlib.reload(settings)
        os.environ.pop("SSL_CERT_FILE", None)  # slow to read, and the loopback Hub has no TLS
    exec(source, {"run_as_child_of": _run_as_child_of})


def _run_as_child_of(parent, module):
    def getppid():
        with suppress(ProcessLookupError):
            os.kill(parent, 0)
            return parent
        return 1

    os.getppid, sys.executable = getppid, forks.python()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
