"""Real processes that start at once, as forks of a server that has made their imports already.

Run as a script, this file stands in for `python -m MODULE`: it has the module run in such a fork,
with its own streams and environment, passes signals on, and ends as the fork does. So it imports
little. The servers are in fork_server.py.
"""

import json
import os
import select
import signal
import socket
import sys

FOLDER_VARIABLE = "TESTS_FORK_SERVERS"  # where their sockets are, one for each kind
SERVER_OF_MODULE = {
    "clanker": "torch",
    "clanker.hub_client": "hub",
    "clanker.hub_mirror.transfers": "hub",
    "clanker.cloud.billing_check": "modal",
    "tests.support.laptop": "modal",
}
running = set()


class Fork:
    """Runs Python `source` in a session of its own, which is killed if this process ends first."""

    def __init__(self, server, source, argv, env, cwd, streams):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{os.environ[FOLDER_VARIABLE]}/{server}")
        socket.send_fds(self._socket, [b"\n"], streams)
        request = {"source": source, "argv": argv, "env": env, "cwd": cwd}
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self.pid, self.exitcode = self._number(), None
        running.add(self)

    def _number(self):
        if not (reply := self._socket.recv(4, socket.MSG_WAITALL)):
            raise RuntimeError("The fork server has ended. Its output is in `log`, by its socket.")
        return int.from_bytes(reply, signed=True)

    def join(self, seconds=None):
        if self.exitcode is None:
            ending = select.poll()
            ending.register(self._socket, select.POLLIN)
            if ending.poll(None if seconds is None else 1000 * seconds):
                self.exitcode = self._number()
                self._socket.close()
                running.discard(self)

    def is_alive(self):
        self.join(0)
        return self.exitcode is None

    def send(self, number):
        try:  # noqa: SIM105
            os.kill(self.pid, number)
        except ProcessLookupError:
            pass

    def kill(self):
        if self.is_alive():
            self.send(signal.SIGKILL)
            self.join()


def python():
    """A program to use in place of `sys.executable`."""
    return f"{os.environ[FOLDER_VARIABLE]}/python"


def stand_in(arguments):
    option, *argv = arguments[1:] if arguments[0] == "-P" else arguments
    if option != "-m" or (module := argv[0]) not in SERVER_OF_MODULE:
        os.execv(sys.executable, [sys.executable, *arguments])
    source = f"run_as_child_of({os.getppid()}, {module!r})"
    here = os.getcwd()  # noqa: PTH109
    fork = Fork(SERVER_OF_MODULE[module], source, argv, dict(os.environ), here, [0, 1, 2])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: fork.send(number))
    fork.join()
    if fork.exitcode < 0:
        if -fork.exitcode != signal.SIGKILL:
            signal.signal(-fork.exitcode, signal.SIG_DFL)
        signal.raise_signal(-fork.exitcode)
    sys.exit(fork.exitcode)


if __name__ == "__main__":
    os.environ[FOLDER_VARIABLE] = sys.argv[1]
    stand_in(sys.argv[2:])
