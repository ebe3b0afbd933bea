"""The `Engine` of a drafter. Its frozen parent runs beside it, through stock `transformers`.

The parent's answers are part of its state, so checkpoints and the mirror hold them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clanker.console.log import log
from clanker.data.answers import Answers
from clanker.devices import kernel_choice
from clanker.devices.kernel_choice import DTYPES, tf32_products
from clanker.errors import ClankerError
from clanker.model import (
    Batch,
    DraftBatch,
    Drafter,
    Drafting,
    Example,
    Kernels,
    Reading,
    aim_heads,
    initialize_drafter,
    scale_features,
)
from clanker.model_loading.dflash import transformers_objection
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.loading import drafter_of, load_published
from clanker.model_loading.published_drafter import open_drafter
from clanker.model_loading.stock import load_stock
from clanker.recipe.memory import MicroBatching
from clanker.recipe.schema import Recipe, StepShape
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.run_control.parent import find_parent
from clanker.run_folder.checkpoint import ANSWERS_PREFIX, Checkpoint
from clanker.run_folder.tensors import named_weights
from clanker.training.drafting.reader import ParentReader
from clanker.training.engines.pytorch.state import TrainingState
from clanker.training.engines.pytorch.stepping import SteppingEngine, device_of
from clanker.training.ranks import Ranks

_GROUP_TOKENS = 2048


@dataclass(frozen=True)
class DraftState(TrainingState):
    answers: Answers

    def write(self, folder: Path) -> list[str]:
        self.answers.write(folder / (name := f"{ANSWERS_PREFIX}-00000.safetensors"))
        return [*super().write(folder), name]


class DraftEngine(SteppingEngine):
    def __init__(
        self,
        drafter: Drafter,
        parent: Any,
        recipe: Recipe,
        kernels: Kernels,
        ranks: Ranks = Ranks(),  # noqa: B008
        micro_batch: int | None = None,
    ) -> None:
        super().__init__(drafter, recipe, kernels, ranks)
        assert recipe.drafter is not None
        self.drafter, self.parent, self.answers = drafter, parent, Answers()
        self._published = recipe.drafter.init_from
        self.common: Tensor | None = None  # the tokens that the loss covers, if not all
        self.fallbacks: dict[str, str] = {}
        self._fit = MicroBatching(micro_batch or 1)
        layers, tokens = recipe.drafter.target_layers, self._fit.rows * recipe.seq_len
        self._reader = ParentReader(parent, layers, tokens, ranks.count)
        embed, head = parent.get_input_embeddings(), parent.get_output_embeddings()
        self._drafting = Drafting(drafter, embed, head, kernels)

    def state(self) -> TrainingState:
        return TrainingState(named_weights(self.drafter), self.optimizer.state)

    def snapshot(self) -> DraftState:
        copy = super().snapshot()
        return DraftState(copy.weights, copy.optimizer, self.answers)

    def load(self, checkpoint: Checkpoint | None, parent: ModelFiles | None) -> None:
        if checkpoint is not None:
            self.state().restore(checkpoint)
            self.answers = Answers.read(*checkpoint.tensor_files(ANSWERS_PREFIX))
            return
        for tensor in self.optimizer.state.values():
            tensor.zero_()
        initialize_drafter(self.drafter, self._recipe.seed)
        if self._published and self._ranks.leads:
            load_published(self.drafter, open_drafter(self._published))
        self.answers = Answers()

    def synchronize(self) -> None:
        if self._ranks.count > 1:
            for _, tensor in self.state():
                torch.distributed.broadcast(tensor, 0)
            self.answers = self._ranks.from_leader(self.answers)

    def fit_to_parent(self, examples: Sequence[Example]) -> None:
        """Before the first update, and alike on every rank."""
        features = torch.cat([reading.features for _, reading in self._reader.read(examples)])
        if self._published:
            scale_features(self.drafter, features, keep_outputs=True)
        else:
            initialize_drafter(self.drafter, self._recipe.seed)  # in case a first step was skipped
            scale_features(self.drafter, features, keep_outputs=False)
            mask = torch.tensor([self.drafter.config.mask_id])
            ids = torch.cat([*(example.tokens for example in examples), mask]).to(self.device)
            block_len = examples[0].weights.shape[1] + 1
            aim_heads(self.drafter, features, self._drafting.embed(ids), block_len)
        if self._ranks.count > 1:
            for weight in self.drafter.parameters():
                torch.distributed.broadcast(weight.data, 0)

    def rehearse(self, batch: Batch, shape: StepShape) -> MicroBatching:
        assert isinstance(batch, DraftBatch)
        self._accumulate(batch.examples[: self._fit.rows])
        return self._fit

    def sharpen(self, factor: float) -> None:
        assert factor == 1, "a recipe with a frozen parent cannot sharpen"

    def score(self, example: Example) -> tuple[Tensor, Tensor]:
        """Its drafts' hits and losses."""
        return self._drafting.score(*next(self._reader.read([example])))

    def _gradients(self, batch: Batch, shape: StepShape) -> Tensor:
        assert isinstance(batch, DraftBatch)
        loss = self._accumulate(batch.examples[self._ranks.rank :: self._ranks.count])
        if self._ranks.count > 1:
            for weight in self._trainable:
                torch.distributed.all_reduce(weight.grad)
        return loss

    def _groups(self, examples: Sequence[Example]) -> Iterator[list[tuple[Example, Reading]]]:
        """Short documents go through the drafter together."""
        most, tokens = max(self._recipe.seq_len, _GROUP_TOKENS), 0
        group: list[tuple[Example, Reading]] = []
        for example, reading in self._reader.read(examples):
            if tokens + len(example.tokens) > most:
                yield group
                group, tokens = [], 0
            group.append((example, reading))
            tokens += len(example.tokens)
        if group:
            yield group

    def _accumulate(self, examples: Sequence[Example]) -> Tensor:
        self.drafter.zero_grad(set_to_none=False)
        total = torch.zeros((), device=self.device)
        try:
            with tf32_products(self.device):
                for group in self._groups(examples):
                    total += self._drafting.accumulate(group, self.common)
        except torch.OutOfMemoryError:
            raise ClankerError(
                f"The parent, its drafter and {self._fit.rows * self._recipe.seq_len:,} tokens do "
                "not fit this device. Use a larger card, or a new run with a smaller --seq-len, "
                "--n-layers or --d-ff."
            ) from None
        return total


def build_draft_engine(
    run: OpenRun, options: SessionOptions, device_type: str, ranks: Ranks
) -> DraftEngine:
    """Every rank loads the parent. Rank 0 gets the run's state, and sends it later."""
    device = device_of(device_type, ranks)
    major = kernel_choice.capability(device)
    precision, reason = kernel_choice.choose_precision(major, options.precision)
    if major is None and options.precision is None and kernel_choice.cpu_has_bf16():
        precision, reason = "bf16", "which this CPU multiplies natively"
    source = run.source if ranks.leads else find_parent(run.record)
    assert source is not None and run.recipe.drafter is not None
    log.info(
        "A drafter of %s parameters for a parent of %s, on %d x %s, in %s (%s).",
        f"{run.recipe.trainable_parameters(0):,}",
        *(f"{run.recipe.drafter.parent.parameters:,}", ranks.count, device.type, precision, reason),
    )
    parent, drafter = load_stock(source, device, DTYPES[precision]), drafter_of(run.recipe, device)
    engine = DraftEngine(
        drafter, parent, run.recipe, Kernels(DTYPES[precision]), ranks, options.micro_batch
    )
    if ranks.leads and run.checkpoint is None and (objection := transformers_objection(parent)):
        log.warning(
            "transformers cannot use a drafter with this parent: %s. So neither `sample` nor "
            "`eval --speed` can, and only other engines may.",
            objection,
        )
    engine.load(run.checkpoint if ranks.leads else None, None)
    if ranks.leads:
        engine.host_copy()
    return engine
