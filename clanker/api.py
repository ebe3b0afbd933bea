"""The Python API. Its names are public, and are imported from `clanker` itself."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from clanker.console.log import log
from clanker.data.options import PrepOptions, WorkerOptions
from clanker.data.template_arguments import as_flags
from clanker.errors import UsageError
from clanker.evaluation.bound import Bound, eval_set_for
from clanker.evaluation.options import DEFAULT_TOKENS
from clanker.evaluation.text import Text
from clanker.inference.filling import doubted, filled, rewritten
from clanker.inference.generation import Generation
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.loading import Writer, load_writer
from clanker.inference.options import DEFAULT_ANSWER_TOKENS, DEFAULT_NEW_TOKENS, SamplingOptions
from clanker.inference.request import Request
from clanker.model_loading.files import open_model
from clanker.monitoring.step_report import StepReport
from clanker.options import checked
from clanker.recipe.objectives import NO_LANGUAGE_MODEL
from clanker.run_control.given_data import request_for
from clanker.run_control.options import TrainOptions
from clanker.run_control.reader import read_status
from clanker.run_control.status import Status
from clanker.training import command
from clanker.training.ranks import Ranks

__all__ = ["Bound", "LanguageModel", "Status", "StepReport", "load", "prepare", "train"]


class LanguageModel:
    """A model to generate and score with. `clanker.load` makes one."""

    def __init__(self, model: Writer) -> None:
        self._model = model

    @property
    def _scorer(self) -> LoadedModel:
        if not isinstance(self._model, LoadedModel):
            raise UsageError(NO_LANGUAGE_MODEL)
        return self._model

    def generate(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        stop: Sequence[str] = (),
        **sampling: Any,
    ) -> list[str]:
        """Each prompt's continuation, without the prompt.

        `sampling` takes the options of `clanker sample`, such as `temperature` and `seed`.
        """
        requests = [
            self._model.continuation(prompt, max_new_tokens, stop=_listed(stop))
            for prompt in _listed(prompts)
        ]
        return [generation.text for generation in self._run(requests, sampling)]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = DEFAULT_ANSWER_TOKENS,
        stop: Sequence[str] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arg: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> str:
        """The assistant's answer. A message is `{"role": "user", "content": "..."}`.

        `tools` and `template_arg`, such as `{"enable_thinking": False}`, go to the chat template.
        """
        ids = self._model.chat_ids(messages, tools, template_arg)
        request = self._model.continuation(ids, max_new_tokens, stop=_listed(stop))
        options = self._model.chat_defaults(checked(SamplingOptions, sampling))
        return self._model.generator([request]).run([request], options)[0].text

    def infill(self, templates: Sequence[str], **sampling: Any) -> list[str]:
        """Each text with its gaps filled. `<|mask:8|>` is a gap of eight tokens.

        `<|mask:1-8|>` is one of one to eight, as the model finds best.
        """
        requests = [filled(self._model, text) for text in _listed(templates)]
        return [each.whole_text for each in self._run(requests, sampling)]

    def edit(
        self, texts: Sequence[str], rewrite: Sequence[str] | int, **sampling: Any
    ) -> list[str]:
        """Each text with some words written again: those named, or so many of the least likely."""
        requests = [
            doubted(self._model, text, rewrite)
            if isinstance(rewrite, int)
            else rewritten(self._model, text, _listed(rewrite))
            for text in _listed(texts)
        ]
        return [each.whole_text for each in self._run(requests, sampling)]

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """Each id's row predicts the next token or, if attention looks both ways, its own."""
        return self._scorer.logits(ids)

    def score(
        self, texts: Sequence[str], *, seq_len: int | None = None, max_tokens: int = DEFAULT_TOKENS
    ) -> Bound:
        """The likelihood bound on these documents, and the exact likelihood where there is one."""
        model = self._scorer
        text = Text.of_documents(model, _listed(texts))
        eval_set = eval_set_for(model, text.rows, seq_len, max_tokens)
        losses = eval_set.losses(model.network, model.kernels)
        return eval_set.bound(losses, text.byte_lengths)

    def _run(self, requests: Sequence[Request], sampling: Mapping[str, Any]) -> list[Generation]:
        return self._model.generator(requests).run(requests, checked(SamplingOptions, sampling))


def _listed(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def load(
    model: str | os.PathLike[str],
    *,
    device: str | None = None,
    compile: bool | None = None,
    parent: str | os.PathLike[str] | None = None,
) -> LanguageModel:
    """`model` is a run, a checkpoint, an export or a Hub id. A GPU compiles decoding by default.

    `parent` says where an adapter's parent is, if that is not where the adapter says.
    """
    files = open_model(os.fspath(model)).with_parent_at(os.fspath(parent) if parent else None)
    return LanguageModel(load_writer(files, device, compile))


def prepare(out_dir: str | os.PathLike[str], **options: Any) -> Path:
    """Make a data folder as `clanker prep` does and with its options, and return its path.

    An option that repeats, such as `source`, takes one value or a list, and `template_arg` a dict.
    """
    from clanker.prep import prepare as preparing
    from clanker.prep.summary import describe_left_out, warn_if_short

    workers = checked(WorkerOptions, {"workers": options.pop("workers", None)}).workers
    options["template_arg"] = as_flags(options.get("template_arg"))
    chosen = checked(PrepOptions, options)
    folder = preparing.prepare(Path(out_dir), preparing.PrepJob(chosen.with_defaults(), workers))
    warn_if_short(folder, chosen.scale)
    if left_out := describe_left_out(folder):
        log.warning("%s", left_out)
    return folder.path


def train(
    data_dir: str | os.PathLike[str],
    ckpt_dir: str | os.PathLike[str],
    *,
    on_step: Callable[[StepReport], bool | None] | None = None,
    **options: Any,
) -> Status | None:
    """One session in this process, as `clanker train` runs it and with its options.

    `on_step` is called after each step, on rank 0. If it returns False, the session saves and ends.
    Returns the run's status, as `clanker status` shows it. Ranks other than 0 return None.
    """
    chosen = checked(TrainOptions, options)
    request = request_for(chosen, Path(ckpt_dir), Path(data_dir), time.time())
    if command.train(request, on_step):
        raise KeyboardInterrupt
    return read_status(request.folder) if Ranks.from_environment().leads else None
