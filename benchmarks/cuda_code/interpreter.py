"""Runs emitted kernels on CPU tensors, with Triton's interpreter.

The interpreter takes one program of the grid at a time, in numpy. So blocks are far larger here
than on a card, which changes the order of sums and nothing else.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.cuda_code.emitting import Kernel

_BLOCK_NUMBERS = 1 << 16


class Interpreter:
    """Make it before anything imports Triton, which decides on import whether to interpret."""

    def __init__(self) -> None:
        os.environ["TRITON_INTERPRET"] = "1"
        import triton.language as tl
        from triton.runtime import interpreter

        # These checks take half the time, and assert nothing outside Triton's debug mode.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)
        convert = interpreter._convert_float

        def convert_as_a_card_does(bits: np.ndarray, source: Any, target: Any, mode: Any) -> Any:
            if (source, target) == (tl.bfloat16, tl.float32):
                return np.asarray(bits).view(np.uint16).astype(np.uint32) << 16
            if (source, target) == (tl.float32, tl.bfloat16):
                return round_to_bf16(np.asarray(bits))
            return convert(bits, source, target, mode)

        patch.object(interpreter, "_convert_float", convert_as_a_card_does).start()
        set_up_and_call = interpreter.InterpretedFunction.__call__
        self._set_up: set[object] = set()

        def call(function: Any, *arguments: Any, **options: Any) -> Any:
            """The set-up takes most of a call's time, and is needed only once a launch."""
            if function in self._set_up:
                return function.rewrite()(*arguments, **options)
            self._set_up.add(function)
            return set_up_and_call(function, *arguments, **options)

        patch.object(interpreter.InterpretedFunction, "__call__", call).start()
        self._tuners: dict[Kernel, Any] = {}
        self.launches = 0

    @property
    def mix_order_kernels(self) -> int:
        """How many of those run were reductions over rows and columns at once."""
        return sum("RSPLIT_SIZE" in kernel.parameters for kernel in self._tuners)

    def launch(self, kernel: Kernel, arguments: Sequence[Any]) -> None:
        if kernel not in self._tuners:
            module = kernel.load()
            vars(module).update(_libraries(module.tl))
            self._tuners[kernel] = getattr(module, kernel.name)
        tuner = self._tuners[kernel]
        self._set_up.clear()
        grid, blocks = _tiling(kernel, tuner, dict(zip(kernel.parameters, arguments, strict=False)))
        with np.errstate(all="ignore"):  # masked lanes may hold anything
            tuner.fn[grid](*arguments, **blocks)
        self.launches += 1


def _libraries(tl: Any) -> dict[str, SimpleNamespace]:
    """What the kernels call outside Triton's language, in that language.

    CUDA's maths library cannot be interpreted, and inductor's maximum only number by number.
    """
    from torch._inductor.runtime import triton_helpers

    libdevice = SimpleNamespace(
        exp=lambda x: tl.exp(x), log=lambda x: tl.log(x), rsqrt=lambda x: 1 / tl.sqrt(x)
    )
    helpers = vars(triton_helpers) | {"max2": lambda x, axis: tl.max(x, axis)}
    return {"libdevice": libdevice, "triton_helpers": SimpleNamespace(**helpers)}


def round_to_bf16(numbers: np.ndarray) -> np.ndarray:
    """The bits of the nearest bf16, ties to even. The interpreter's own cast truncates."""
    bits = numbers.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16)


def _tiling(
    kernel: Kernel, tuner: Any, arguments: dict[str, Any]
) -> tuple[tuple[int, ...], dict[str, int]]:
    """The grid, and the block sizes. These divide their axes, unless the kernel has masks."""
    rows, columns = arguments["xnumel"], arguments.get("r0_numel", 1)
    grid_type = tuner.inductor_meta["grid_type"]
    if grid_type == "MixOrderReductionGrid":
        split = tuner.inductor_meta["RSPLIT_SIZE"]
        return (-(-rows // split),), {"XBLOCK": split, "RSPLIT_SIZE": split, "NUM_STAGES": 1}
    if grid_type.startswith("Grid2D") and "r0_numel" not in arguments:
        lines = arguments["ynumel"]
        x_block = _block_of(rows, _BLOCK_NUMBERS)
        y_block = _block_of(lines, _BLOCK_NUMBERS // x_block)
        return (rows // x_block, lines // y_block), {"XBLOCK": x_block, "YBLOCK": y_block}
    if grid_type != "Grid1D":
        raise NotImplementedError(f"{kernel.name} has a {grid_type}, which is not interpreted.")
    width = 1 << (columns - 1).bit_length()
    blocks = {"XBLOCK": _block_of(rows, _BLOCK_NUMBERS // width)}
    if "xmask = xindex <" in kernel.source:
        blocks["XBLOCK"] = _block_of(1 << (rows - 1).bit_length(), _BLOCK_NUMBERS // width)
    if "R0_BLOCK" in kernel.parameters:
        masked = "r0_mask = r0_index <" in kernel.source
        blocks["R0_BLOCK"] = min(width if masked else columns & -columns, _BLOCK_NUMBERS)
    return (-(-rows // blocks["XBLOCK"]),), blocks


def _block_of(length: int, most: int) -> int:
    """The largest power of two that divides `length`, up to `most`."""
    return min(length & -length, max(most, 1))
