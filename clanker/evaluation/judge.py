"""Generative perplexity: how likely another model finds our samples.

Repetition scores very well on it, so it never stands without the samples' entropy.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from clanker.errors import UsageError, import_extra
from clanker.hub_client.downloads import download_model
from clanker.hub_client.failures import HubUnavailableError
from clanker.serialization.tables import Table


def entropy(ids: Sequence[int]) -> float:
    """Of the frequencies of a sample's own tokens, in nats."""
    return -sum(count / len(ids) * math.log(count / len(ids)) for count in Counter(ids).values())


class Judge:
    def __init__(self, name: str, device: torch.device) -> None:
        transformers = import_extra("transformers", "judge", "--judge")
        try:
            if not Path(name).exists():
                # Into the cache that transformers reads, whose own downloads can hang for good.
                with suppress(UsageError):  # transformers says better what is wrong with a name
                    download_model(name, ["model*.safetensors", "tokenizer.json"])
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).eval()
        except (OSError, ValueError, HubUnavailableError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"--judge {name} cannot be loaded: {cause}") from None

    @torch.no_grad()
    def score(self, texts: Sequence[str]) -> Table:
        """Both figures are in the judge's tokens, so that they compare across our tokenizers."""
        longest = self._model.config.max_position_embeddings
        encoded = (self._tokenizer.encode(text)[:longest] for text in texts)
        if not (samples := [ids for ids in encoded if len(ids) > 1]):
            raise UsageError("The samples are empty, so there is nothing to judge.")
        nats = 0.0
        for ids in samples:
            tokens = torch.tensor([ids], device=self._model.device)
            nats += float(self._model(tokens, labels=tokens).loss) * (len(ids) - 1)
        return {
            "generative_perplexity": math.exp(nats / sum(len(ids) - 1 for ids in samples)),
            "sample_entropy": sum(map(entropy, samples)) / len(samples),
            "samples": len(samples),
        }
