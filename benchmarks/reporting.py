"""What the benchmarks share: their command line, their probes, and how they print."""

import argparse
import json
import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--json", action="store_true", help="print one line of JSON")
    return made


def machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} x {name}"


def memory_bytes(field: str = "VmHWM") -> int:
    """This process's peak resident memory, or with VmRSS its present. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(results: dict[str, Any], as_json: bool) -> None:
    results = {**results, "machine": machine()}
    if as_json:
        print(json.dumps(results))
        return
    width = max(map(len, results)) + 2
    for name, value in results.items():
        print(f"{name:<{width}}{f'{value:.4g}' if isinstance(value, float) else value}")
