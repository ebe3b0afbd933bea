"""The benchmark itself, which runs in the environment with torch's CUDA build."""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda_code.accuracy import errors
from benchmarks.cuda_code.counting import count
from benchmarks.cuda_code.decoding import decode
from benchmarks.cuda_code.fake_card import CARDS
from benchmarks.cuda_code.training import train
from benchmarks.reporting import in_fresh_process


def measure(asked: argparse.Namespace, data_dir: Path | None) -> dict[str, Any]:
    """The first workload's figures on the worse card come first, and then every card's own."""
    if torch.version.cuda is None:
        sys.exit(f"error: {sys.executable} has torch {torch.__version__}, which lacks CUDA.")
    by_card: dict[str, dict[str, Any]] = {card: {} for card in asked.cards}
    for card, results in by_card.items():
        if "count" in asked.parts:
            results |= _with_card(card, "Emitting, counting and compiling", count, asked.workloads)
        if "interpret" in asked.parts:
            results |= _with_card(card, "Interpreting", errors, asked.workloads)
    summary: dict[str, Any] = {}
    if "interpret" in asked.parts:
        found = [results["max_error"] for results in by_card.values()]
        summary["max_error"] = math.nan if any(map(math.isnan, found)) else max(found)
    if "count" in asked.parts:
        counts = [results[asked.workloads[0]] for results in by_card.values()]
        ratios = (each["memory_estimate_ratio"] for each in counts)
        summary["elementwise_gb"] = max(each["elementwise_gb"] for each in counts)
        summary["memory_estimate_ratio"] = max(ratios, key=lambda ratio: abs(ratio - 1))
        for name in ("blocks", "convert"):
            if name in asked.workloads:
                moved = (results[name]["elementwise_gb"] for results in by_card.values())
                summary[f"{name}_elementwise_gb"] = max(moved)
    if "decode" in asked.parts:
        summary |= _with_card(asked.cards[-1], "Decoding", decode, None)
    if data_dir is not None:
        summary["training"] = _with_card(asked.cards[-1], "Training", train, data_dir)
    return {**summary, **by_card, "torch": torch.__version__}


def _with_card(card: str, doing: str, part: Callable[..., Any], argument: object) -> Any:
    print(f"{doing} for the {card}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        return in_fresh_process(part, CARDS[card], argument, Path(scratch))
