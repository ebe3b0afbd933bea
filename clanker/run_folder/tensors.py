"""Tensors to and from a checkpoint's safetensors files.

Weights carry the names that `transformers` gives them, so an export is the same files.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from clanker.errors import DamagedError

FILE_BYTES = 1 << 30  # a download that breaks off starts its file again

Tensors = Mapping[str, Tensor]


def named_weights(network: torch.nn.Module, *, trainable_only: bool = False) -> dict[str, Tensor]:
    return {
        name if name.startswith("lm_head") else f"model.{name}": weight.detach()
        for name, weight in network.named_parameters()
        if weight.requires_grad or not trainable_only
    }


def write_tensors(
    folder: Path, prefix: str, tensors: Tensors | Iterator[tuple[str, Tensor]]
) -> list[str]:
    """Returns the files' names. Of an iterator, one file's tensors are held at a time."""
    names: list[str] = []
    for group in _file_groups(tensors.items() if isinstance(tensors, Mapping) else tensors):
        names.append(f"{prefix}-{len(names):05d}.safetensors")
        save_file(group, folder / names[-1], metadata={"format": "pt"})
    return names


def _file_groups(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size_bytes = 0
    for name, tensor in tensors:
        size_bytes += tensor.nbytes
        if size_bytes > FILE_BYTES and group:
            yield group
            group, size_bytes = {}, tensor.nbytes
        group[name] = tensor
    yield group


def read_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that no second copy of a model is ever held."""
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
        except SafetensorError as error:
            raise DamagedError(f"{path} is damaged: {error}.") from None


def load_into(targets: Tensors, tensors: Iterable[tuple[str, Tensor]], where: object) -> None:
    missing = set(targets)
    for name, tensor in tensors:
        if name not in targets or targets[name].shape != tensor.shape:
            raise DamagedError(f"{where} holds {name} {list(tensor.shape)}, which does not fit.")
        targets[name].copy_(tensor)
        missing.discard(name)
    if missing:
        raise DamagedError(f"{where} lacks {min(missing)}.")


def sha256_of_tensors(tensors: Tensors) -> str:
    """Of names and values, however they are spread over files."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
