"""The live displays, on a pseudo-terminal, as an emulator of one shows them."""

import os
import pty
import subprocess
from contextlib import suppress

import pyte

from tests.support import forks
from tests.support.commands import ROOT, clanker, clean_environment


def on_a_terminal(*arguments):
    """All that was sent to the terminal, and the screen at the end."""
    ours, theirs = pty.openpty()
    environment = clean_environment() | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    command = [forks.python(), "-P", "-m", "clanker", *map(str, arguments)]
    sent, screen = b"", pyte.Screen(120, 40)
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=environment, cwd=ROOT
    ) as child:
        os.close(theirs)
        with suppress(OSError):  # which is how Linux says that the other end is closed
            while chunk := os.read(ours, 65_536):
                sent += chunk
    os.close(ours)
    pyte.ByteStream(screen).feed(sent)
    assert child.returncode == 0, sent
    return sent.decode(), screen


def text_of(screen):
    return "\n".join(line.rstrip() for line in screen.display).strip()


def test_training_redraws_one_display_and_the_log_keeps_plain_lines(train, run):
    _, screen = on_a_terminal(*train, "--val-every", 10)
    shown = text_of(screen)
    assert shown.count("tok/s") == 1 and "step 20  stage" in shown
    assert "Step 10: validation bound" in shown and "The run is finished" in shown
    assert not screen.cursor.hidden
    (log,) = run.glob("*.log")
    assert log.read_text().count("tok/s") == 3 and "\x1b" not in log.read_text()


def test_a_sample_is_seen_filling_in_and_only_the_text_stays(trained):
    sample = ["sample", trained, "--prompt", "7. The cat", "--max-new-tokens", 24]
    sent, screen = on_a_terminal(*sample)
    assert "░" in sent
    assert text_of(screen) == clanker(*sample).ok().out.strip()


def test_watching_ends_with_the_run(twin):
    assert text_of(on_a_terminal("status", twin, "--watch")[1]).startswith("run: finished")
