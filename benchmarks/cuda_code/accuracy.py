"""A block, the head and block attention at real widths, interpreted, against uncompiled fp32.

Both sides get the same inputs and the same incoming gradient. An error is the largest difference in
an output or a gradient, over the largest value of the reference's.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from clanker.model.block_attention import BlockLayout, block_attention  # type: ignore
from clanker.model.head import Teacher, chunk_rows, weighted_loss  # type: ignore
from clanker.model.rope import frequencies, rotations  # type: ignore
from torch import Tensor

from benchmarks.cuda_code.emitting import emit_cuda_code
from benchmarks.cuda_code.fake_card import FakeCard, pretend
from benchmarks.cuda_code.interpreter import Interpreter
from benchmarks.flash_stand_in import flash_on_cpu
from benchmarks.rounding import ProductsInFp32, attention_in_fp32
from benchmarks.workload import Workload
from clanker.devices.kernel_choice import fastest_kernels
from clanker.model import Kernels, Network, Spans, random_network

CPU = torch.device("cpu")
# From 4,096 tokens on, inductor sums a norm's two gradients in one kernel, as it does in training.
_SPAN_LENGTHS = (1, 67, 188, 768, 1024, 2048)
_FROZEN_SPAN_LENGTHS = (1, 67, 188)  # a frozen norm has only one gradient
_BLOCK_LEN, _PADDING = 8, 16
_BLOCK_STARTS = (*range(1, 68, _BLOCK_LEN), *range(73, 256, _BLOCK_LEN))  # in those spans


def errors(card: FakeCard, names: list[str], scratch: Path) -> dict[str, Any]:
    interpreter = Interpreter()
    pretend(card, scratch)
    emit_cuda_code(CPU, interpreter.launch)
    kernels = replace(fastest_kernels(card.major, "bf16", compiled=True), residual=torch.bfloat16)
    found = {}
    for config in {Workload.named(name).with_layers(1).config: None for name in names}:
        torch.manual_seed(0)
        network = random_network(config, CPU, kernels.dtype)
        for part in (_block, _head, _block_attention):
            run = part(network)
            with ProductsInFp32(), flash_on_cpu():
                results = run(kernels)
            for name, expected in run(Kernels()).items():
                error = float((results[name] - expected).abs().max() / expected.abs().max())
                found[f"{name}, {config.d_model} wide"] = error
    worst = max(found, key=lambda name: (math.isnan(found[name]), found[name]))
    return {
        "max_error": found[worst],
        "max_error_in": worst,
        "tensors_compared": len(found),
        "mix_order_kernels_run": interpreter.mix_order_kernels,
    }


def _block(network: Network) -> Callable[[Kernels], dict[str, Tensor]]:
    config, block = network.config, network.layers[0]
    spans = Spans.of(_FROZEN_SPAN_LENGTHS if config.frozen else _SPAN_LENGTHS)
    speeds = frequencies(config.head_dim, config.rope_theta, config.rope_bands, CPU)
    cos, sin = rotations(spans.positions, speeds, torch.float32)
    x, incoming = (_bf16_numbers(len(spans.positions), config.d_model) for _ in range(2))
    leaves = {"the block's input": x.requires_grad_(), **dict(block.named_parameters())}
    attend = partial(attention_in_fp32, spans=spans)

    def run(kernels: Kernels) -> dict[str, Tensor]:
        out = block(x, cos, sin, attend, kernels, config.adapter_rank > 0).float()
        return {"the block's output": out.detach(), **_gradients((out * incoming).sum(), leaves)}

    return run


def _head(network: Network) -> Callable[[Kernels], dict[str, Tensor]]:
    config, rows = network.config, chunk_rows(CPU) - 1  # the last row is padding
    hidden = _bf16_numbers(rows, config.d_model).requires_grad_()
    targets, weights = torch.randint(config.mask_id, (rows,)), torch.rand(rows) / rows
    teacher = None
    if config.frozen:
        teacher = Teacher(_bf16_numbers(rows, config.d_model), torch.rand(rows))

    def run(kernels: Kernels) -> dict[str, Tensor]:
        head = network.head
        loss = weighted_loss(hidden, head, targets, weights, config.mask_id, kernels, teacher)
        leaves = {"the head's input": hidden, "the head": head}
        return {"the loss": loss.detach(), **_gradients(loss, leaves)}

    return run


def _block_attention(network: Network) -> Callable[[Kernels], dict[str, Tensor]]:
    config, spans = network.config, Spans.of(_FROZEN_SPAN_LENGTHS, causal=True)
    layout = BlockLayout.of(torch.tensor(_BLOCK_STARTS), _BLOCK_LEN, spans)
    noisy_count, clean_count = len(_BLOCK_STARTS) * _BLOCK_LEN + _PADDING, len(spans.positions)
    q, incoming = (_bf16_numbers(noisy_count, config.n_heads, config.head_dim) for _ in range(2))
    leaves = {"the noisy queries": q.requires_grad_()}
    for stream, count in (("noisy", noisy_count), ("clean", clean_count)):
        for name in ("keys", "values"):
            leaf = _bf16_numbers(count, config.n_kv_heads, config.head_dim)
            is_frozen = stream == "clean" and config.adapter_rank > 0
            leaves[f"the {stream} {name}"] = leaf.requires_grad_(not is_frozen)

    def run(kernels: Kernels) -> dict[str, Tensor]:
        attend = block_attention(layout, clean_count, _PADDING, kernels)
        out = attend(*(leaf.to(kernels.dtype) for leaf in leaves.values()))[:-_PADDING].float()
        loss = (out * incoming[:-_PADDING]).sum()
        return {"block attention's output": out.detach(), **_gradients(loss, leaves)}

    return run


def _bf16_numbers(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16().float()


def _gradients(loss: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    trainable = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    grads = torch.autograd.grad(loss, list(trainable.values()))
    return {f"the gradient of {name}": grad for name, grad in zip(trainable, grads, strict=True)}
