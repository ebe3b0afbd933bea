"""Small networks with random weights, and batches for them."""

import torch

from clanker.model import Masking, Network, NetworkConfig, diffusion_batch

VOCAB, MASK = 50, 49
CPU = torch.device("cpu")


def small_network(seed=0, device=CPU, **changes):
    shape = {
        "d_model": 32,
        "n_layers": 2,
        "n_heads": 4,
        "n_kv_heads": 2,
        "head_dim": 16,
        "d_ff": 48,
        "frozen": bool(changes.get("adapter_rank")),
    }
    network = Network.empty(NetworkConfig(VOCAB, MASK, **shape | changes), device)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in network.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + noise / 5 if weight.ndim == 1 else noise / weight.shape[1] ** 0.5)
    return network


def random_batch(lengths, seed=0, masking=Masking()):  # noqa: B008
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(MASK, (sum(lengths),), generator=generator)
    return diffusion_batch(tokens, torch.tensor(lengths), MASK, masking, generator)


def gradients(network, batch, kernels):
    loss = network(batch, kernels)
    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, trainable)]


def relative_error(ours, theirs):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True))


def few_words_network(**changes):
    """It has much to say of the first three tokens only, so its drafts are often right."""
    network = small_network(**changes).double()
    network.head.data[3:] = 0
    network.head.data[:3] *= 3
    return network
