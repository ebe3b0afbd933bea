"""A stock model's greedy answers to many prompts at once.

It is `generate` with two savings: finished rows leave the batch, and keys and values are written
in place instead of being copied at every token.
"""

import gc
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clanker.errors import ClankerError
from clanker.model_loading.stock import import_transformers

_PREFILL_TOKENS = 8192  # in one pass, over all rows
_CHECK_EVERY = 8  # tokens. A check waits for the device
_ROOM_TOKENS = 64  # by which a cache grows
_LEAVING_SHARE = (
    0.125  # of the rows, that must have finished before the cache is copied without them
)


class Abandoned(Exception):
    """Raised by a caller's `on_pass`, to give the batch up."""


class Answerer:
    def __init__(self, model: Any, stop_ids: Collection[int], most_rows: int) -> None:
        self._model, self._stop_ids, self.most_rows = model, frozenset(stop_ids), most_rows

    def answer(
        self, prompts: Sequence[Sequence[int]], limit: int, on_pass: Callable[[], None]
    ) -> list[list[int]]:
        """Each answer ends with its stop token, or after `limit` tokens."""
        answers: list[list[int]] = []
        while part := prompts[len(answers) :][: self.most_rows]:
            try:
                answers += self._answer_together(part, limit, on_pass)
                continue
            except torch.OutOfMemoryError:
                self.most_rows = len(part) // 2
            if not self.most_rows:
                raise ClankerError(
                    "The parent cannot answer even one prompt in this device's memory. Use a "
                    "larger card, or a new run with a smaller --seq-len."
                )
            gc.collect()
            torch.cuda.empty_cache()
        return answers

    @torch.inference_mode()
    def _answer_together(
        self, prompts: Sequence[Sequence[int]], limit: int, on_pass: Callable[[], None]
    ) -> list[list[int]]:
        device, width = self._model.device, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(each)) + list(each) for each in prompts]).to(device)
        lengths = torch.tensor(list(map(len, prompts)), device=device)
        mask = (torch.arange(width, device=device) >= width - lengths[:, None]).long()
        cache, step = _new_cache(self._model), max(_PREFILL_TOKENS // len(prompts), 1)
        for start in range(0, width, step if cache is not None else width):
            stop = start + step if cache is not None else width
            newest, cache = self._next_tokens(ids[:, start:stop], mask[:, :stop], cache)
            on_pass()
        answers: list[list[int]] = [[] for _ in prompts]
        rows, unread = list(range(len(prompts))), [newest]
        for count in range(1, limit + 1):
            if count % _CHECK_EVERY == 0 or count == limit:
                open_rows = self._collect([answers[row] for row in rows], unread)
                if not open_rows or count == limit:
                    break
                if len(open_rows) <= (1 - _LEAVING_SHARE) * len(rows):
                    kept = torch.tensor(open_rows, device=device)
                    cache.reorder_cache(kept)
                    rows, newest, mask = [rows[n] for n in open_rows], newest[kept], mask[kept]
            mask = F.pad(mask, (0, 1), value=1)
            newest, cache = self._next_tokens(newest, mask, cache)
            unread.append(newest)
            on_pass()
        return answers

    def _next_tokens(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(dim=1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        outputs = self._model(
            ids,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return outputs.logits[:, -1:].argmax(dim=2), outputs.cache

    def _collect(self, answers: list[list[int]], unread: list[Tensor]) -> list[int]:
        """Move the unread tokens to their answers. Returns the rows that have not stopped."""
        for answer, tokens in zip(answers, torch.cat(unread, dim=1).tolist(), strict=True):
            for token in tokens:
                if not answer or answer[-1] not in self._stop_ids:
                    answer.append(token)
        unread.clear()
        return [row for row, answer in enumerate(answers) if answer[-1] not in self._stop_ids]


def _new_cache(model: Any) -> Any:
    """None for a model with other layers than full attention, which then makes its own."""
    transformers = import_transformers()
    plain = transformers.cache_utils.DynamicLayer

    class InPlaceLayer(plain):  # type: ignore[misc, valid-type]
        """`keys` and `values` are views of buffers that have room for more."""

        keys: Tensor
        values: Tensor
        buffers: tuple[Tensor, ...] = ()

        def update(self, *new: Any, **_: Any) -> tuple[Tensor, Tensor]:
            start, new = self.get_seq_length(), new[:2]
            stop = start + new[0].shape[2]
            if not self.buffers or stop > self.buffers[0].shape[2]:
                held = (self.keys, self.values) if start else [each[:, :, :0] for each in new]
                room = (0, 0, 0, stop - start + _ROOM_TOKENS)
                self.buffers = tuple(F.pad(each, room) for each in held)
            for buffer, states in zip(self.buffers, new, strict=True):
                buffer[:, :, start:stop] = states
            self.keys, self.values = (buffer[:, :, :stop] for buffer in self.buffers)
            self.is_initialized = True
            return self.keys, self.values

        def reorder_cache(self, rows: Tensor) -> None:
            super().reorder_cache(rows)
            self.buffers = ()

    cache = transformers.DynamicCache(config=model.config)
    if not cache.layers or any(type(layer) is not plain for layer in cache.layers):
        return None
    cache.layers = [InPlaceLayer() for _ in cache.layers]
    return cache
