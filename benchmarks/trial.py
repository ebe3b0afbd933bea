"""Short trainings in memory, through the product's own batches and steps."""

import argparse
import copy
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from clanker.data.folder import DataFolder
from clanker.data.options import PrepOptions
from clanker.data.shards import TokenStream
from clanker.devices.kernel_choice import fastest_kernels, inference_kernels
from clanker.evaluation.bound import EvalSet
from clanker.model import Kernels, Network, initialize
from clanker.model_loading.loading import network_config
from clanker.prep.prepare import PrepJob, prepare
from clanker.recipe.flops import batch_flops
from clanker.recipe.objectives import objective_of
from clanker.recipe.schema import Recipe
from clanker.training.batches import Batches
from clanker.training.engines.pytorch.engine import TorchEngine

CPU = torch.device("cpu")
KERNELS = inference_kernels(CPU)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", type=Path, required=True, help="with train/ and validation/")
    parser.add_argument(
        "--fast",
        dest="kernels",
        action="store_const",
        const=fastest_kernels(None, "bf16", compiled=True),
        default=KERNELS,
        help="train compiled and in bf16, as a GPU does; scoring stays in fp32",
    )


def prepare_corpus(corpus: Path, out: Path, vocab_size: int) -> DataFolder:
    """`corpus` holds the folders train/ and validation/, or is a source that prep splits."""
    train, validation = str(corpus / "train"), str(corpus / "validation")
    wanted = PrepOptions((train,), val_source=validation, vocab_size=vocab_size)
    if not Path(train).is_dir():
        wanted = PrepOptions((str(corpus),), vocab_size=vocab_size)
    return prepare(out, PrepJob(wanted.with_defaults()))


def bound(network: Network, eval_set: EvalSet, context: int | None = None) -> float:
    losses = eval_set.losses(network, KERNELS, context)
    return eval_set.mean_and_stderr(eval_set.span_bounds(losses))[0]


def validation_set(data: DataFolder, recipe: Recipe, most_tokens: int) -> EvalSet:
    objective = objective_of(recipe.stages[-1], data.meta.mask_id, data.meta.eot_id)
    stream = data.stream("val")
    return EvalSet.of(stream.read(0, len(stream)), recipe.seq_len, most_tokens, objective)


@dataclass
class Trial:
    """Its budget is `steps`, `cpu_seconds`, or `flops`, which stands for time and is repeatable."""

    recipe: Recipe
    stream: TokenStream
    engine: TorchEngine
    eot_id: int
    steps: int | None = None
    flops: float = 0.0
    cpu_seconds: float = 0.0
    cpu_seconds_spent: float = 0.0
    step: int = 0
    rows: int = 0
    flops_spent: float = 0.0

    @classmethod
    def begin(
        cls,
        recipe: Recipe,
        stream: TokenStream,
        ids: tuple[int, int, int],
        kernels: Kernels,
        steps: int | None = None,
        flops: float = 0.0,
    ) -> "Trial":
        """`ids` are the vocabulary's size, the mask token and end-of-text."""
        network = Network.empty(network_config(recipe.model, *ids[:2]), CPU)
        initialize(network, recipe.optimizer.init, recipe.seed)
        return cls(recipe, stream, TorchEngine(network, recipe, kernels), ids[2], steps, flops)

    @property
    def progress(self) -> float:
        if self.cpu_seconds:
            return self.cpu_seconds_spent / self.cpu_seconds
        return self.step / self.steps if self.steps else self.flops_spent / self.flops

    def branch(self, recipe: Recipe) -> "Trial":
        """A copy that goes on with other stages."""
        return replace(self, recipe=recipe, engine=copy.deepcopy(self.engine))

    def train(self, until: float = 1.0) -> Network:
        recipe, config = self.recipe, self.engine.network.config
        batches = Batches(recipe, self.stream, config.mask_id, self.eot_id)
        while (progress := self.progress) < until:
            began, stage = time.process_time(), recipe.stage_at(progress)
            batch, shape = batches.draw(stage, self.step, self.rows), recipe.step_shape(stage)
            self.engine.step(batch, shape, recipe.lr_scale(progress), self.step)
            self.step, self.rows = self.step + 1, self.rows + shape.rows
            self.cpu_seconds_spent += time.process_time() - began
            self.flops_spent += batch_flops(recipe, config.vocab_size, batch)
            self.engine.sharpen(recipe.sharpening(progress, self.progress))
        return self.engine.network
