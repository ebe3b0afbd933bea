"""Real faults for a command: a terminal that closes, a disk that fills, a rank that stops."""

import contextlib
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path


def output_to(descriptor):
    """A hook that sends both outputs there, as a shell would have before the command began."""
    return (
        f"import sys\nout = {descriptor}\nos.dup2(out, 1); os.dup2(out, 2)\n"
        "sys.stdout, sys.stderr = (open(n, 'w', closefd=False) for n in (1, 2))\n"
    )


class Terminal:
    """A command started with `hook` has this as its controlling terminal, and writes to it."""

    def __init__(self):
        self._master, self._slave = pty.openpty()
        os.set_blocking(self._master, False)
        name = os.ttyname(self._slave)
        self.hook = "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # also when we run under nohup
        self.hook += output_to(f"os.open({name!r}, os.O_RDWR)")
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._drain, daemon=True)
        self._reader.start()

    def _drain(self):
        while not self._closed.wait(0.01):
            with contextlib.suppress(OSError):
                os.read(self._master, 1 << 16)

    def close(self):
        """As when ssh drops: the command gets SIGHUP, and its writes fail."""
        self._closed.set()
        self._reader.join()
        os.close(self._slave)
        os.close(self._master)


class SmallDisk:
    """A tmpfs at `path`, seen only by commands started with `hook`. We reach it as `outside`.

    It holds their temporary files too. Raises OSError where Linux's user namespaces are missing.
    """

    def __init__(self, path, megabytes=40):
        path.mkdir()
        script = 'mount -t tmpfs -o size="$1"m none "$0" && mkdir "$0/tmp" && echo ready && cat'
        command = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            path,
            str(megabytes),
        ]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if self._holder.stdout.readline() != b"ready\n":
            self.close()
            raise OSError("A tmpfs cannot be mounted here.")
        self.path, self.outside = path, Path(f"/proc/{self._holder.pid}/root{path}")
        self.hook = (
            f"import sys; sys.executable = {sys.executable!r}  # a fork would not see the disk\n"
            "import ctypes, tempfile\nhere = os.getcwd()\n"
            "for kind in ('user', 'mnt'):\n"
            f"    space = os.open('/proc/{self._holder.pid}/ns/' + kind, os.O_RDONLY)\n"
            "    assert ctypes.CDLL(None).setns(space, 0) == 0\n"
            f"os.chdir(here); tempfile.tempdir = os.environ['TMPDIR'] = '{path}/tmp'\n"
        )

    def fill(self, spare_bytes=0):
        filler = self.outside / "filler"
        with contextlib.suppress(OSError), filler.open("ab", 0) as file:
            while True:
                file.write(bytes(1 << 16))
        if spare_bytes:
            os.truncate(filler, filler.stat().st_size - spare_bytes)

    def free(self):
        (self.outside / "filler").unlink(missing_ok=True)

    def close(self):
        self._holder.communicate()


def descendants(pid):
    """Linux only."""
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                yield child
                yield from descendants(child)


def pid_of_rank(launcher_pid, rank):
    for pid in descendants(launcher_pid):
        with contextlib.suppress(OSError):
            trains = b"\0train\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
            if trains and f"\0RANK={rank}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                return pid
    raise LookupError(f"There is no rank {rank}.")
