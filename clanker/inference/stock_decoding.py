"""One answer from stock `generate`, with a drafter or without, and the time of each pass."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Decoded:
    """It is also what `generate` streams to."""

    on_pass: Callable[[list[int]], None] | None = None
    ids: list[int] = field(default_factory=list)  # the new ones, with the one that stopped it
    marks: list[float] = field(default_factory=lambda: [time.perf_counter()])  # then a pass's end
    _has_prompt: bool = False

    @property
    def passes(self) -> int:
        return len(self.marks) - 1

    @property
    def seconds(self) -> float:
        return self.marks[-1] - self.marks[0]

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            self.marks.append(time.perf_counter())
            if self.on_pass is not None:
                self.on_pass(tokens.flatten().tolist())
        self._has_prompt = True

    def end(self) -> None:
        pass


def decode_with_stock(
    parent: Any,
    prompt: Sequence[int],
    limit: int,
    stop_ids: Collection[int],
    assistant: Any = None,
    on_pass: Callable[[list[int]], None] | None = None,
    **settings: Any,
) -> Decoded:
    """Greedy, unless `settings` say otherwise."""
    ids, decoded = torch.tensor([prompt], device=parent.device), Decoded(on_pass)
    if assistant is not None:
        settings |= {"assistant_model": assistant, "speculation_type": "dflash"}
    whole = parent.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=limit,
        eos_token_id=sorted(stop_ids) or None,
        pad_token_id=0,
        streamer=decoded,
        **{"do_sample": False} | settings,
    )
    decoded.ids = whole[0, len(prompt) :].tolist()
    return decoded
