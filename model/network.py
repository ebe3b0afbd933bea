"""The network: a stack of Qwen3 blocks. A batch says how its tokens attend, and there is no time
input.

A batch with a noisy stream goes through each layer twice, the clean tokens first. If only the noisy
ones pass through the adapter, and the other weights are frozen, the clean stream needs no gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attend, Spans
from .batch import Batch, NoisyStream
from .block_attention import block_attention
from .config import NetworkConfig
from .head import Teacher, chunk_rows, weighted_loss
from .kernels import Kernels
from .layer import Block
from .projection import Gate, Projection
from .rope import rotations_of


def is_adapter_weight(name: str) -> bool:
    return "adapter_" in name


class Network(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        table = torch.empty(config.vocab_size, config.d_model)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(Block(config, number) for number in range(config.n_layers))
        self.norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)
        if not config.tie_embeddings:
            self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.adapter_rank:
            self.adapter_mask = nn.Parameter(torch.empty(config.d_model))  # the mask's embedding
        if config.frozen:
            for name, weight in self.named_parameters():
                weight.requires_grad_(is_adapter_weight(name))

    @classmethod
    def empty(
        cls, config: NetworkConfig, device: torch.device, projections: torch.dtype = torch.float32
    ) -> "Network":
        """A network whose weights are still to be loaded or initialized.

        `projections` is the type of the blocks' matrices. Those that train need fp32.
        """
        with torch.device("meta"):
            network = cls(config)
        matrices = {id(each.weight) for each in network.modules() if isinstance(each, Projection)}
        blanks = {
            name: torch.empty(
                weight.shape,
                dtype=projections if id(weight) in matrices else weight.dtype,
                device=device,
            )
            for name, weight in network.named_parameters()
        }
        network.load_state_dict(blanks, assign=True)
        return network

    @classmethod
    def to_train(cls, config: NetworkConfig, device: torch.device, dtype: torch.dtype) -> "Network":
        """An empty one to train with matmuls in `dtype`. Frozen projections are held in it."""
        return cls.empty(config, device, dtype if config.frozen else torch.float32)

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.config.tie_embeddings else self.lm_head).weight

    def forward(self, batch: Batch, kernels: Kernels) -> Tensor:
        """The batch's share of its step's loss."""
        clean, noisy = self._streams(batch, kernels)
        hidden, targets, weights, teacher = (
            self._final(clean, batch.scored),
            batch.targets,
            batch.weights,
            None,
        )
        if (stream := batch.noisy) is not None:
            hidden = torch.cat([hidden, self._final(noisy, stream.scored)])
            targets = torch.cat([targets, stream.targets])
            weights = torch.cat([weights, stream.weights])
            if stream.distilled is not None:
                places = stream.layout.places()[stream.scored].clamp(max=len(clean) - 1)
                teacher_states = self._final(clean, torch.cat([batch.scored, places])).detach()
                teacher = Teacher(teacher_states, F.pad(stream.distilled, (len(batch.scored), 0)))
        mask_id = self.config.mask_id
        return weighted_loss(hidden, self.head, targets, weights, mask_id, kernels, teacher)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Iterable[Attend],
        wanted: Tensor,
        kernels: Kernels,
        noisy: Tensor | None = None,
    ) -> Tensor:
        """The final states of the tokens `wanted`, with each layer's attention given.

        `noisy` marks the tokens of noisy blocks, as a bool [tokens, 1].
        """
        x = self._embed(tokens, noisy=noisy is not None)
        cos, sin = rotations_of(self.config, positions, x.dtype)
        gate: Gate = self.config.lora
        if noisy is not None and self.config.adapter_rank and not self.config.lora:
            gate = noisy
        for block, attend in zip(self.layers, attends, strict=True):
            x = block(x, cos, sin, attend, kernels, gate)
        return self._final(x, wanted)

    def _streams(self, batch: Batch, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The last layer's output for the clean tokens, and for the noisy ones if there are any."""
        clean = self._embed(batch.tokens)
        angles = rotations_of(self.config, batch.spans.positions, clean.dtype)
        if batch.noisy is not None:
            return self._two_streams(clean, angles, batch.spans, batch.noisy, kernels)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return kernels.attention(q, k, v, batch.spans)

        for block in self.layers:
            clean = _call(kernels, block, clean, *angles, attend, kernels, self.config.lora)
        return clean, clean[:0]

    def _two_streams(
        self,
        clean: Tensor,
        angles: tuple[Tensor, Tensor],
        spans: Spans,
        stream: NoisyStream,
        kernels: Kernels,
    ) -> tuple[Tensor, Tensor]:
        padding = stream.padding(len(clean)) if kernels.compiler else 0
        noisy = self._embed(F.pad(stream.tokens.flatten(), (0, padding)), noisy=True)
        positions = F.pad(stream.layout.positions(spans), (0, padding))
        noisy_angles = rotations_of(self.config, positions, noisy.dtype)
        attend_blocks = block_attention(stream.layout, len(clean), padding, kernels)
        gate = self.config.adapter_rank > 0

        def layer(block: Block, clean: Tensor, noisy: Tensor) -> tuple[Tensor, Tensor]:
            context: list[Tensor] = []

            def attend_clean(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                context.extend((k, v))
                return kernels.attention(q, k, v, spans)

            def attend_noisy(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                return attend_blocks(q, k, v, *context)

            clean = block(clean, *angles, attend_clean, kernels, self.config.lora)
            return clean, block(noisy, *noisy_angles, attend_noisy, kernels, gate)

        for block in self.layers:
            clean, noisy = _call(kernels, layer, block, clean, noisy)
        return clean, noisy

    def _embed(self, tokens: Tensor, *, noisy: bool = False) -> Tensor:
        x = self.embed_tokens(tokens)
        if (noisy or self.config.lora) and self.config.adapter_rank:
            x = torch.where((tokens == self.config.mask_id)[:, None], self.adapter_mask, x)
        return x

    def _final(self, x: Tensor, wanted: Tensor) -> Tensor:
        return self.norm(x.index_select(0, wanted).to(self.norm.weight.dtype))

    def logits(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        """[positions, vocab_size], with the mask token ruled out."""
        logits = F.linear(hidden.to(kernels.dtype), self.head.to(kernels.dtype))
        logits[:, self.config.mask_id] = -torch.inf
        return logits.to(hidden.dtype)

    @property
    def sharpened_weights(self) -> tuple[str, ...]:
        """The ends of the names of the weights that scale attention's logits."""
        return ("q_norm.weight",) if self.config.qk_norm else ("q_proj.weight", "q_proj.bias")

    @torch.no_grad()
    def sharpen(self, factor: float) -> None:
        """Multiply every attention logit. It is done in the weights, so an export has it too."""
        for name, weight in self.named_parameters():
            if factor != 1 and name.endswith(self.sharpened_weights):
                weight.mul_(factor)

    def scored_states(self, batch: Batch, kernels: Kernels) -> Tensor:
        """The final states of the scored positions: the clean stream's, then the noisy one's."""
        clean, noisy = self._streams(batch, kernels)
        states = self._final(clean, batch.scored)
        if batch.noisy is None:
            return states
        return torch.cat([states, self._final(noisy, batch.noisy.scored)])

    @torch.no_grad()
    def losses(self, batch: Batch, kernels: Kernels) -> Tensor:
        """The unweighted cross-entropy at each scored position, in the same order."""
        hidden, targets = self.scored_states(batch, kernels), batch.targets
        if batch.noisy is not None:
            targets = torch.cat([targets, batch.noisy.targets])
        rows = chunk_rows(hidden.device)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat(
            [F.cross_entropy(self.logits(x, kernels), y, reduction="none") for x, y in chunks]
        )


def _call(kernels: Kernels, layer: Callable[..., Any], *inputs: Any) -> Any:
    if kernels.recompute:
        return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
    return layer(*inputs)
