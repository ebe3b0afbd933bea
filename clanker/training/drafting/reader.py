"""The parent's hidden states and likeliest tokens for a step's documents.

A GPU reads them again at every step, several documents a pass. A CPU keeps what fits a bounded
cache, and reads one document a pass, so that a reading is the same whether it was kept or not.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from clanker.model import Example, Reading

LIKELIEST = 16
_MOST_CACHE_BYTES = 4e9  # on one machine, and a quarter of its memory at most


class ParentReader:
    def __init__(
        self, parent: Any, target_layers: Sequence[int], pass_tokens: int, ranks: int = 1
    ) -> None:
        """`pass_tokens` bounds a pass over several documents, padding included."""
        self._parent, self._layers = parent, [layer + 1 for layer in target_layers]
        on_cpu = parent.device.type == "cpu"
        self._pass_tokens = 0 if on_cpu else pass_tokens
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self._room_bytes = min(_MOST_CACHE_BYTES, memory_bytes / 4) / ranks if on_cpu else 0
        self._cache: dict[tuple[bytes, int], Reading] = {}

    def read(self, examples: Sequence[Example]) -> Iterator[tuple[Example, Reading]]:
        """The longest first. Nothing is evicted, since an epoch would evict all before its use."""
        left = sorted(examples, key=lambda example: -len(example.tokens))
        while left:
            count = max(self._pass_tokens // len(left[0].tokens), 1)
            group, left = left[:count], left[count:]
            key = (group[0].tokens.numpy().tobytes(), group[0].first_scored)
            readings = [self._cache[key]] if key in self._cache else self.read_together(group)
            if key not in self._cache and readings[0].nbytes <= self._room_bytes:
                self._cache[key] = readings[0]
                self._room_bytes -= readings[0].nbytes
            yield from zip(group, readings, strict=True)

    @torch.no_grad()
    def read_together(self, group: Sequence[Example]) -> list[Reading]:
        """Padding follows the text, where a causal model never sees it."""
        ids = torch.nn.utils.rnn.pad_sequence([each.tokens for each in group], batch_first=True)
        kept = ids.shape[1] - min(each.first_scored for each in group)
        outputs = self._parent(
            ids.to(self._parent.device),
            use_cache=False,
            output_hidden_states=self._layers,
            logits_to_keep=kept,
        )
        # bf16 halves the cache, and has the range that a residual stream needs.
        features = torch.cat([outputs.hidden_states[n] for n in self._layers], dim=2).bfloat16()
        logits, likeliest = outputs.logits[:, -kept:].topk(min(LIKELIEST, outputs.logits.shape[2]))
        readings = []
        for row, example in enumerate(group):
            skipped, stop = ids.shape[1] - kept, len(example.tokens)
            scored = slice(example.first_scored - skipped, stop - skipped)
            readings.append(
                Reading(features[row, :stop], likeliest[row, scored], logits[row, scored])
            )
        return readings
