"""Free disk space, checked before it is needed."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from clanker.console.log import format_bytes
from clanker.errors import UsageError

FREE_SPACE_VARIABLE = "CLANKER_FREE_GB"
_MEMORY_DISK = Path("/dev/shm")
_SCRATCH_BYTES = 100e6


def free_bytes(path: Path) -> float:
    """`path` need not exist yet. The variable is for file systems that misreport their space."""
    if stated := os.environ.get(FREE_SPACE_VARIABLE):
        try:
            return float(stated) * 1e9
        except ValueError:
            raise UsageError(f"{FREE_SPACE_VARIABLE} must be a number, not {stated!r}.") from None
    return shutil.disk_usage(_existing(path)).free


def on_one_disk(first: Path, second: Path) -> bool:
    return _existing(first).stat().st_dev == _existing(second).stat().st_dev


def require_space(path: Path, size_bytes: float, purpose: str, advice: str) -> None:
    free = free_bytes(path)
    if free < size_bytes:
        raise UsageError(
            f"{purpose} needs about {format_bytes(size_bytes)} of disk at {path}, "
            f"and {format_bytes(free)} is free. {advice}"
        )


def is_disk_full(error: Exception) -> bool:
    """safetensors passes the system's error on as text."""
    codes = (errno.ENOSPC, errno.EDQUOT)
    return any(os.strerror(code) in str(error) for code in codes)


def move_scratch_if_full() -> bool:
    """Transfers need temporary files, so on a full disk those go to memory. True if they moved."""
    with suppress(OSError):  # raised when no temporary folder takes a byte
        scratch = Path(tempfile.gettempdir())
        if scratch == _MEMORY_DISK or shutil.disk_usage(scratch).free > _SCRATCH_BYTES:
            return False
    if not os.access(_MEMORY_DISK, os.W_OK):
        return False
    tempfile.tempdir = os.environ["TMPDIR"] = str(_MEMORY_DISK)
    os.environ["HF_XET_CACHE"] = str(_MEMORY_DISK / f"clanker-xet-{os.getuid()}")
    return True


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file that never changes, or copy it where links do not work."""
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _existing(path: Path) -> Path:
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())
