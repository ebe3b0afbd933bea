"""What `make install` runs: it makes .venv, with a Python and a torch that suit this machine.

It runs as a script on whichever Python the machine has, from 3.7 on, so it imports only the
standard library. An install that fails removes the environment that it began.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

VENV = Path(".venv")
_OLDEST_PYTHON = (3, 11)
_OTHER_PYTHONS = ("python3.12", "python3.13", "python3.11", "python3.14")
_PYTORCH_INDEX = "https://download.pytorch.org/whl/"
# The oldest drivers that run CUDA 12 and CUDA 13, and the compute capabilities that matter.
_CUDA_12_DRIVER, _CUDA_13_DRIVER = 525, 580
_OLDEST_CUDA_13_CARD, _BLACKWELL = 7.5, 10.0
_LAST_CUDA_12_8_TORCH = "torch==2.11.0"  # CUDA 12.6 has no kernels for Blackwell

_PRINT_VERSION = "import sys; print(*sys.version_info[:2])"
_PRINT_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
_PRINT_USABLE_TORCH = (
    "import os, torch; assert torch.__version__ >= '2.11'; torch.ones(1, device='cuda').item(); "
    "print(os.path.dirname(torch.__path__[0]))"
)


class InstallError(Exception):
    pass


class TorchBuild(NamedTuple):
    requirement: str
    index_url: str | None = None  # None is pip's own
    reason: str = ""


def choose_python() -> str:
    """The one that runs this script, or else a newer one from the PATH."""
    if sys.version_info[:2] >= _OLDEST_PYTHON:
        return sys.executable
    ours = f"{sys.executable} is Python {sys.version_info[0]}.{sys.version_info[1]}"
    for python in filter(None, map(shutil.which, _OTHER_PYTHONS)):
        if _is_new_enough(python):
            print(f"{ours}, which is too old. Using {python}.")
            return python
    raise InstallError(
        f"{ours}, and clankerDiffusion needs Python 3.11 or newer. Nothing was installed. "
        "To get a newer one, which takes no root:\n\n"
        "    python3 -m pip install --user uv && python3 -m uv python install 3.12\n"
        '    make install PYTHON="$(python3 -m uv python find 3.12)"'
    )


def choose_torch(pinned: str) -> TorchBuild:
    """PyPI's torch is built for CUDA 13. PyTorch's own index has builds for older drivers."""
    driver, capability = _ask_driver("driver_version"), _ask_driver("compute_cap")
    if driver is None:
        return TorchBuild(pinned)
    if driver < _CUDA_12_DRIVER:
        raise InstallError(
            f"This machine's NVIDIA driver is {int(driver)}, and no torch from 2.11 on runs on one "
            f"older than {_CUDA_12_DRIVER}. Update the driver, or rent another machine."
        )
    if capability is not None and capability < _OLDEST_CUDA_13_CARD:
        reason = f"CUDA 13 does not support cards of compute capability {capability}"
    elif driver < _CUDA_13_DRIVER:
        reason = f"The NVIDIA driver is {int(driver)}, and CUDA 13 needs {_CUDA_13_DRIVER}"
    else:
        return TorchBuild(pinned)
    if capability is not None and capability >= _BLACKWELL:
        return TorchBuild(f"{_LAST_CUDA_12_8_TORCH}+cu128", f"{_PYTORCH_INDEX}cu128", reason)
    return TorchBuild(f"{pinned}+cu126", f"{_PYTORCH_INDEX}cu126", reason)


def install() -> None:
    python, inside = choose_python(), str(VENV / "bin/python")
    lines = Path("requirements.txt").read_text().splitlines()
    (pinned,) = (line for line in lines if line.startswith("torch=="))
    lines.remove(pinned)
    if (VENV / "pyvenv.cfg").exists() and not _is_new_enough(inside):
        print(f"Replacing {VENV}, whose Python is too old or gone.")
        shutil.rmtree(VENV)
    is_new = not VENV.exists()
    print(f"Installing into {VENV}. With torch, that takes a few minutes.", flush=True)
    machine_packages = _output(python, "-c", _PRINT_USABLE_TORCH)
    build = None if machine_packages else choose_torch(pinned)
    try:
        _make_venv(python)
        if build is None:
            print("Keeping this machine's torch.")
            packages = Path(_output(inside, "-c", _PRINT_PACKAGES))
            (packages / "machine.pth").write_text(machine_packages + "\n")
        else:
            lines.append(build.requirement)
            if build.index_url:
                print(f"{build.reason}. Installing {build.requirement} from {build.index_url}.")
                _pip(inside, build.requirement, "--index-url", build.index_url)
        (VENV / "requirements.txt").write_text("\n".join(lines) + "\n")
        _pip(inside, "-r", str(VENV / "requirements.txt"))
        _pip(inside, "--no-deps", "-e", ".")
    except BaseException:
        if is_new:
            shutil.rmtree(VENV, ignore_errors=True)
        raise
    if _ask_driver("driver_version") is not None:
        subprocess.call([inside, "-m", "clanker.devices.toolchain"])


def _make_venv(python: str) -> None:
    if subprocess.call([python, "-m", "venv", str(VENV)]):
        raise InstallError(
            f"{python} could not make {VENV}. On Debian and Ubuntu, install its venv package "
            "first, such as python3.12-venv."
        )


def _pip(python: str, *arguments: str) -> None:
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*install, *arguments]):
        raise InstallError(f"`pip install {' '.join(arguments)}` failed, for the reason above.")


def _is_new_enough(python: str) -> bool:
    return tuple(map(int, _output(python, "-c", _PRINT_VERSION).split())) >= _OLDEST_PYTHON


def _ask_driver(field: str) -> float | None:
    """The first card's answer as a number, or None where there is no driver or no answer."""
    answer = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    number = re.match(r"\d+\.\d+", answer)
    return float(number[0]) if number else None


def _output(*command: str) -> str:
    """What a command prints. It is empty if the command is missing, fails or hangs."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.strip()


if __name__ == "__main__":
    try:
        install()
    except InstallError as error:
        sys.exit(f"error: {error}")
