"""How diffusion language models are commonly trained, written fairly.

Stock Qwen3 made bidirectional, SDPA, full logits, a uniform mask rate with the 1/t weight, and
fused AdamW. On a GPU it runs under bf16 autocast.
"""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from clanker.model_loading.hf_config import make_config
from clanker.recipe.schema import Shape

_LOWEST_RATE = 1e-3


class Baseline:
    def __init__(self, shape: Shape, vocab_size: int, mask_id: int, device: torch.device) -> None:
        table = make_config(shape, False, 8192, None, {"vocab_size": vocab_size})
        with device:
            self.model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**table))
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
        )
        self._mask_id, self._device = mask_id, device

    def step(self, rows: Tensor, lr: float, micro_batch: int) -> float:
        total = torch.zeros((), device=self._device)
        for part in rows.to(self._device).split(micro_batch):
            rates = torch.empty(len(part), 1, device=self._device).uniform_(_LOWEST_RATE, 1)
            masked = torch.rand(part.shape, device=self._device) < rates
            with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
                logits = self.model(part.masked_fill(masked, self._mask_id)).logits
                losses = F.cross_entropy(logits[masked], part[masked], reduction="none")
            loss = (losses / rates.expand_as(masked)[masked]).sum() / rows.numel()
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)
