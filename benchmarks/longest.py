"""`tiny` on 131,072 tokens at once: one scoring pass and one denoising step, and their memory."""

import time

import torch

from benchmarks.reporting import memory_bytes, parser, show
from benchmarks.trial import CPU, KERNELS
from clanker.evaluation.bound import token_losses
from clanker.model import (
    Decoding,
    Masking,
    Network,
    Runner,
    Sampling,
    Task,
    diffusion_batch,
    diffusion_decoder,
    initialize,
)
from clanker.model_loading.loading import network_config
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe

_VOCAB_SIZE, _MASK_ID, _BLOCK = 4096, 4095, 32


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--length", type=int, default=131_072)
    asked = options.parse_args()
    config = network_config(new_recipe(RecipeOptions("tiny")).model, _VOCAB_SIZE, _MASK_ID)
    network = initialize(Network.empty(config, CPU), "normal", 0)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(_MASK_ID, (asked.length,), generator=generator)
    lengths = torch.tensor([asked.length])

    began = time.perf_counter()
    batch = diffusion_batch(tokens, lengths, _MASK_ID, Masking((0.5, 0.5)), generator)
    loss = float(token_losses(network, KERNELS, batch).mean())
    scored = time.perf_counter()
    tokens[-_BLOCK:] = _MASK_ID
    state = Decoding(ids := tokens.numpy(), ids == _MASK_ID, generator, asked.length)
    Runner(network, KERNELS).run([Task(diffusion_decoder(state, Sampling(steps=1)), asked.length)])
    results = {
        "length": asked.length,
        "loss": loss,
        "tokens_revealed": int((state.tokens[-_BLOCK:] != _MASK_ID).sum()),
        "scoring_seconds": scored - began,
        "denoising_seconds": time.perf_counter() - scored,
        "peak_gb": memory_bytes() / 1e9,
    }
    show(results, asked.json)


if __name__ == "__main__":
    main()
