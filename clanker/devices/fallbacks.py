"""The slower paths that training and decoding can fall back to, and what each costs.

The costs are estimates for `08b` on an A100, from counted work. docs/gpu.md gives the method.
"""

from collections.abc import Mapping

from clanker.console.log import log

Fallbacks = Mapping[str, str]  # for each kind below, why it was taken

_KINDS = {
    "uncompiled": (
        "Running uncompiled",
        "about 60% more time a step, and twice the memory a token",
    ),
    "split_reductions": ("Compiling with split reductions", "about 2% more time a step"),
    "no_flash_3": ("Using FlashAttention 2", "about 10% more time a step than version 3"),
    "no_flash": (
        "Using SDPA without the variable-length flash kernel",
        "a kernel launch for each document, so time is lost where documents are short",
    ),
    "recompute": ("Recomputing activations", "about 30% more time for those steps"),
    "no_graphs": (
        "Decoding without CUDA graphs",
        "a launch from Python for every kernel, which is most of a small model's time",
    ),
    "uncompiled_decoding": ("Decoding uncompiled", "a kernel for each elementwise operation"),
}


def _describe(kind: str, cause: str) -> str:
    action, cost = _KINDS.get(kind, (kind, "an unknown amount of time"))
    return f"{action}: {cause}. That costs {cost}."


def warn_of_fallback(kind: str, cause: str) -> None:
    log.warning("%s", _describe(kind, cause))


def describe_fallbacks(fallbacks: Fallbacks) -> list[str]:
    return [_describe(kind, cause) for kind, cause in fallbacks.items()]
