"""The precision and the kernels that a device is fastest with. The engine checks them first."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from clanker.model import Kernels, flash_attention, span_attention

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def capability(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"


def cpu_has_bf16() -> bool:
    """Whether its products in bf16 are native, and so about twice as fast as those in fp32."""
    return torch.cpu._is_avx512_bf16_supported()


def choose_precision(major: int | None, asked: str | None) -> tuple[str, str]:
    """The precision for a card's compute capability, or for a CPU, and the reason for it."""
    if asked == "fp32" and major is not None and major >= 8:
        return asked, "as asked, with TF32 products"
    if asked:
        return asked, "as asked"
    if major is None:
        return "fp32", "on a CPU"
    if major < 8:
        return "fp16", "with loss scaling, since this card has no bf16"
    return "bf16", "with fp32 master weights"


def fastest_kernels(major: int | None, precision: str, compiled: bool) -> Kernels:
    flash = major is not None and major >= 8 and precision != "fp32"
    attention = flash_attention if flash else span_attention
    return Kernels(DTYPES[precision], attention, "inductor" if compiled else None)


@contextmanager
def tf32_products(device: torch.device, allowed: bool = True) -> Iterator[None]:
    """Let tensor cores take fp32 products, at fp32's range and fp16's precision.

    That is safe in a training step, whose other products are coarser. Scores are not taken so.
    """
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user chose a place. A mere import of the compiler names a temporary one."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def inference_kernels(device: torch.device) -> Kernels:
    """Uncompiled, with SDPA, which needs no check."""
    precision, _ = choose_precision(capability(device), None)
    return Kernels(DTYPES[precision], span_attention)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # not on Windows, which only samples

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
