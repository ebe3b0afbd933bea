"""llama.cpp's server in this process, through the binding xllamacpp, with its own counters."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from clanker.export.gguf import gguf_file, write_network
from clanker.export.gguf_tokenizer import describe_tokenizer
from clanker.model_loading.files import open_model
from clanker.model_loading.loading import base_tensors


def write_f16(parent: str, out: Path) -> None:
    """A Llama parent, as llama.cpp's own converter would write it."""
    model = open_model(parent)
    rows = model.vocabulary_rows()
    tensors = (
        (name, tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32))
        for name, tensor in base_tensors(model, rows)
    )
    with gguf_file(out, "llama") as writer:
        describe_tokenizer(writer, model, rows)
        write_network(writer, model, tensors)


class LlamaServer:
    """With `drafts` and no `drafter`, it looks its drafts up among the text's n-grams."""

    def __init__(self, parent: Path, drafter: Path | None = None, drafts: int = 0) -> None:
        import xllamacpp

        params, kinds = xllamacpp.CommonParams(), xllamacpp.common_speculative_type
        params.model.path, params.hostnames, params.port = str(parent), ["127.0.0.1"], _free_port()
        params.offline, params.verbosity, params.n_parallel, params.n_ctx = True, 1, 1, 1024
        speculative = params.speculative
        for threads in (params.cpuparams, params.cpuparams_batch, speculative.draft.cpuparams):
            threads.n_threads = torch.get_num_threads()
        if drafter is not None:
            speculative.types = [kinds.COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH]
            speculative.draft.mparams.path, speculative.draft.n_max = str(drafter), drafts
        elif drafts:
            speculative.types = [kinds.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
            speculative.ngram_simple.size_n, speculative.ngram_simple.size_m = 2, drafts
        self._server = xllamacpp.Server(params)

    def answer(self, prompt: Sequence[int], limit: int) -> dict[str, Any]:
        """Its greedy `text`, its `tokens`, the parent's `passes`, and the `seconds` of them all."""
        request = {"prompt": list(prompt), "max_tokens": limit, "temperature": 0, "top_k": 1}
        reply = self._server.handle_completions(request | {"cache_prompt": False})
        timings = reply["timings"]
        return {
            "text": reply["choices"][0]["text"],
            "tokens": timings["predicted_n"],
            "passes": timings["predicted_n"] - timings.get("draft_n_accepted", 0),
            "seconds": (timings["prompt_ms"] + timings["predicted_ms"]) / 1000,
        }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
