"""Whether this machine has a GPU or a TPU that can run a kernel, and if not, why."""

import importlib.util
import json
import shutil
import subprocess
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clanker.console.log import log
from clanker.errors import UsageError
from clanker.sizes import get_size
from clanker.system.processes import spawn

XLA_DEVICES = ("tpu", "xla")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_TPU_MODELS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_NO_TPU = (
    "this machine has none. Choose a TPU in the notebook's settings. If you have, the platform has "
    "handed out a CPU in its place: start the session again."
)
_OTHER_TORCH = (
    "Install a torch built for this driver and card (`make install` chooses one, or see "
    "pytorch.org), or rent a machine with a newer driver."
)


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    name: str = ""
    problem: str = ""
    chips: int = 0  # those that JAX drives. One process has them all, so `count` is then 1


def probe(asked: str | None = None) -> Gpus:
    """In a process of its own, so that a launcher holds no memory on a card."""
    if asked == "cpu":
        return Gpus()
    if asked in XLA_DEVICES or (asked is None and has_tpu()):
        return _probe_jax(needs_tpu=asked != "xla")
    if not _has_driver():
        return Gpus(problem="this machine has no NVIDIA driver. Use a GPU machine, or Modal.")
    child = spawn([], module=__name__, stdout=subprocess.PIPE)
    lines = child.communicate()[0].splitlines()
    if child.returncode or not lines:
        return Gpus(problem=f"torch crashed while it tried one. {_OTHER_TORCH}")
    return Gpus(**json.loads(lines[-1]))


def has_tpu() -> bool:
    """By the PCI ids of Google's TPUs, which needs no JAX."""
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == "0x1ae0" and model in _TPU_MODELS:
                return True
    return False


def _probe_jax(needs_tpu: bool) -> Gpus:
    if needs_tpu and not has_tpu():
        return Gpus(problem=_NO_TPU)
    install = f"In the checkout: pip install -e '.[{'tpu' if needs_tpu else 'xla'}]'."
    if importlib.util.find_spec("jax") is None:
        return Gpus(problem=f"jax is not installed. {install}")
    child = spawn([], module="clanker.training.engines.xla.probe", stdout=subprocess.PIPE)
    lines = child.communicate()[0].splitlines()
    found = Gpus(**json.loads(lines[-1])) if lines and not child.returncode else Gpus()
    if not found.chips or (needs_tpu and "TPU" not in found.name):
        return Gpus(
            problem="jax cannot use this machine's. Another process may hold it, or jax may lack "
            f"its libtpu. {install}"
        )
    return found


def choose_device(size: str, asked: str | None, gpus: Gpus) -> str:
    """cpu, cuda or xla."""
    if gpus.chips:
        return "xla"
    if asked in XLA_DEVICES or (asked is None and gpus.problem and has_tpu()):
        raise UsageError(f"{'XLA' if asked == 'xla' else 'A TPU'} cannot be used: {gpus.problem}")
    if asked == "cpu" or gpus.count:
        return asked or "cuda"
    if asked == "cuda" or get_size(size).needs_gpu:
        raise UsageError(
            f"{'--device cuda' if asked else 'Size ' + size} needs a GPU, but {gpus.problem} "
            "On a CPU, use --size tiny, or force it with --device cpu."
        )
    return "cpu"


def inference_device(asked: str | None) -> str:
    """The GPU where it works. A machine whose GPU cannot be used says so, and why."""
    if asked == "cpu":
        return "cpu"
    gpus = try_gpus()
    if gpus.count:
        return asked or "cuda"
    if asked:
        raise UsageError(f"--device {asked} needs a GPU, but {gpus.problem}")
    if _has_driver():
        log.warning("Running on the CPU. This machine has a GPU, but %s", gpus.problem)
    return "cpu"


def _has_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def try_gpus() -> Gpus:
    import torch

    build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return Gpus(problem=f"{build} was built without CUDA. {_OTHER_TORCH}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        said = f" ({str(caught[0].message).split('. ')[0]})" if caught else ""
        return Gpus(
            problem=f"{build} sees none{said}. Unless CUDA_VISIBLE_DEVICES hides them, the driver "
            f"is likely older than its CUDA {torch.version.cuda}: see nvidia-smi. {_OTHER_TORCH}"
        )
    name = torch.cuda.get_device_name()
    try:
        square = torch.ones(8, 8, device="cuda")
        (square @ square).sum().item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        return Gpus(problem=f"{build} cannot run on the {name} ({cause}). {_OTHER_TORCH}")
    return Gpus(torch.cuda.device_count(), name)


if __name__ == "__main__":
    print(json.dumps(vars(try_gpus())))
