"""Compiled kernels on the checkpoints volume, where `smoke` and every session of any run find them.

Each card and release of torch has a folder. A folder is only ever removed whole, since the
compiler's files refer to each other, and losing one costs one compilation.
"""

import importlib.metadata
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from clanker.console.log import log
from clanker.devices.gpu_specs import parse_gpu

CACHE = ".cache"
_USED_FILE = ".used"
_KEPT_SECONDS = 30 * 86_400
_MOST_FILES = 20_000  # a v1 volume slows down past 50,000
_MOST_BYTES = 5e9


def use_compile_cache(runs_root: Path, gpu: str) -> dict[str, str]:
    """The environment that sends the compilers there."""
    name = f"{parse_gpu(gpu)[0].name}-torch-{importlib.metadata.version('torch')}"
    folder = runs_root / CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _USED_FILE).write_text(str(time.time()))
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


@dataclass(frozen=True)
class _Folder:
    path: Path
    used_at: float
    files: int
    size_bytes: int

    @classmethod
    def measure(cls, path: Path) -> "_Folder":
        sizes = [file.stat().st_size for file in path.rglob("*") if file.is_file()]
        marker = path / _USED_FILE if (path / _USED_FILE).exists() else path
        return cls(path, marker.stat().st_mtime, len(sizes), sum(sizes))


def prune_compile_cache(runs_root: Path) -> None:
    """Keep the folders that were used last, as far as the limits allow."""
    folders = [_Folder.measure(path) for path in (runs_root / CACHE).glob("*") if path.is_dir()]
    files_left, bytes_left = _MOST_FILES, _MOST_BYTES
    for folder in sorted(folders, key=lambda folder: -folder.used_at):
        fits = folder.files <= files_left and folder.size_bytes <= bytes_left
        if fits and time.time() - folder.used_at < _KEPT_SECONDS:
            files_left, bytes_left = files_left - folder.files, bytes_left - folder.size_bytes
        else:
            log.info("Removing the compiled kernels in %s, to save space.", folder.path.name)
            shutil.rmtree(folder.path, ignore_errors=True)
