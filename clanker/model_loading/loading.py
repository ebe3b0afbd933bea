"""From a model's files to a network with its weights."""

from collections.abc import Iterator
from dataclasses import fields

import torch
from torch import Tensor

from clanker.errors import DamagedError
from clanker.model import Drafter, Network, NetworkConfig, is_adapter_weight
from clanker.model_loading.dflash import FEATURE_SCALE, engine_name
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.published_drafter import PublishedDrafter
from clanker.recipe.schema import Recipe, Shape
from clanker.run_folder.tensors import load_into, named_weights, read_tensors

_BY_TOKEN = ("model.embed_tokens.weight", "lm_head.weight")


def network_config(
    shape: Shape, vocab_size: int, mask_id: int, recipe: Recipe | None = None
) -> NetworkConfig:
    names = (field.name for field in fields(NetworkConfig) if hasattr(shape, field.name))
    values = {name: getattr(shape, name) for name in names}
    if recipe is not None:
        values |= {"adapter_rank": recipe.low_rank, "lora": bool(recipe.lora_rank)}
        values["frozen"] = recipe.freezes_parent
    return NetworkConfig(vocab_size, mask_id, **values)


def drafter_of(recipe: Recipe, device: torch.device) -> Drafter:
    """With no weights yet."""
    settings = recipe.drafter
    assert settings is not None
    config = network_config(recipe.model, settings.parent.vocab_size, settings.mask_token_id)
    with torch.device("meta"):
        drafter = Drafter(config, len(settings.target_layers))
    return drafter.to_empty(device=device)


def load_published(drafter: Drafter, published: PublishedDrafter) -> None:
    tensors = {engine_name(name): tensor for name, tensor in read_tensors(published.weight_files)}
    tensors.setdefault(FEATURE_SCALE, torch.ones(drafter.feature_scale.shape))
    targets = {engine_name(name): weight for name, weight in named_weights(drafter).items()}
    load_into(targets, tensors.items(), published.name)


def load_weights(network: Network, model: ModelFiles) -> None:
    """All but an adapter's."""
    targets = {n: w for n, w in named_weights(network).items() if not is_adapter_weight(n)}
    load_into(targets, base_tensors(model, network.config.vocab_size), model.name)


def base_tensors(model: ModelFiles, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
    """As the network has them: tables fit the vocabulary, and a tied head comes once.

    A LoRA is merged into them.
    """
    base = model.base()
    return _merged(base, vocab_size) if base.has_lora else _stored(base, vocab_size)


def _merged(model: ModelFiles, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
    update = dict(read_tensors(model.adapter_files))
    for name, tensor in base_tensors(model.parent(), vocab_size):
        module = name.removesuffix(".weight")
        try:
            if name.endswith("_proj.weight"):
                factors = (update[f"{module}.adapter_out"], update[f"{module}.adapter_in"])
                tensor = torch.addmm(tensor.float(), *factors)
            elif name == _BY_TOKEN[0] and model.knows_mask:
                tensor = tensor.to(torch.float32, copy=True)
                tensor[model.load_tokenizer().mask_id] = update["model.adapter_mask"]
        except KeyError as error:
            raise DamagedError(f"{model.name} lacks {error.args[0]}.") from None
        yield name, tensor


def _stored(model: ModelFiles, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
    tied: Tensor | None = None
    for name, tensor in read_tensors(model.weight_files):
        is_tied_head = name == "lm_head.weight" and model.shape.tie_embeddings
        if name in _BY_TOKEN and model.shape.tie_embeddings:
            if tied is not None and not torch.equal(tied, tensor):
                raise DamagedError(
                    f"{model.name} has tie_word_embeddings, and a head that differs from its "
                    "embedding. Set it to false in config.json."
                )
            tied = tensor
        if not is_tied_head and not name.endswith("inv_freq"):
            yield name, _resized(tensor, vocab_size) if name in _BY_TOKEN else tensor


def load_adapter(network: Network, model: ModelFiles) -> None:
    targets = {n: w for n, w in named_weights(network).items() if is_adapter_weight(n)}
    load_into(targets, read_tensors(model.adapter_files), model.name)


def _resized(table: Tensor, vocab_size: int) -> Tensor:
    """A pretrained table may be padded, or lack the mask token, which starts as the mean."""
    if len(table) >= vocab_size:
        return table[:vocab_size]
    mean = table.float().mean(dim=0)
    return torch.cat([table.float(), mean.expand(vocab_size - len(table), -1)])
