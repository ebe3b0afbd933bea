"""The `Engine` on JAX. One process drives all the chips, and the state lives on them.

A torch engine on the host is the way in and out: it loads a state, and is filled for a save.
Nothing else reads it, unless no step has been taken since.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from clanker.console.log import counted, log
from clanker.devices import kernel_choice
from clanker.devices.gpu_specs import card_named
from clanker.errors import ClankerError, summary_of
from clanker.model import Batch, Kernels, Network, NetworkConfig, Runner
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.loading import network_config
from clanker.recipe.memory import ChipMemory, MicroBatching
from clanker.recipe.schema import Recipe, StepShape
from clanker.recipe.xla_support import LONGEST_BLOCK_ROW
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.run_folder.checkpoint import Checkpoint
from clanker.training.engines.base import Outcome
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.state import TrainingState
from clanker.training.engines.xla.attention import splash_error
from clanker.training.engines.xla.operators import JAX_TYPES
from clanker.training.engines.xla.packs import Edges, Pack, PackShape
from clanker.training.engines.xla.programs import BY_CHIP, EVERYWHERE, Programs, StepPlan
from clanker.training.engines.xla.state import AXIS, State

_TOLERANCE = 0.05  # of attention's output and gradients; bf16 rounding stays well below it


class XlaEngine:
    is_compiled = True

    def __init__(
        self,
        config: NetworkConfig,
        recipe: Recipe,
        kernels: Kernels,
        devices: Sequence[Any],
        micro_batch: int | None = None,
    ) -> None:
        network = Network.empty(config, torch.device("cpu"))
        self._host = TorchEngine(network, recipe, kernels)
        network.zero_grad()  # the host computes none
        self._recipe, self._kernels, self._micro_batch = recipe, self._host.kernels, micro_batch
        self._devices, self._platform = devices, devices[0].platform
        mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self._programs = Programs(
            network, self._host.optimizer, recipe, self._kernels, mesh, self._platform
        )
        self._rotations = self._programs.rotations()
        self._state = State({}, {}, {})
        self._host_is_current = False
        self._fits: dict[tuple[int, int], MicroBatching] = {}
        self.steps: dict[StepPlan, Any] = {}  # compiled
        self._scorings: dict[PackShape, Any] = {}
        self._told_idle: set[int] = set()
        self.fallbacks: dict[str, str] = {}

    @property
    def hardware(self) -> str:
        return self._devices[0].device_kind if self._platform == "tpu" else f"XLA {self._platform}"

    def peak_memory_bytes(self) -> int:
        """Of the fullest chip."""
        peaks = [(each.memory_stats() or {}).get("peak_bytes_in_use", 0) for each in self._devices]
        return max(peaks) or self._host.peak_memory_bytes()

    def load(self, checkpoint: Checkpoint | None, parent: ModelFiles | None) -> None:
        self._host.load(checkpoint, parent)
        self._send()

    def synchronize(self) -> None:
        """There is one rank."""

    def snapshot(self) -> TrainingState:
        self._programs.placement.fetch(self._state)
        self._host_is_current = True
        return self._host.state()

    def runner(self) -> Runner | None:
        """On the host, if these very weights have just been saved."""
        return Runner(self._host.network, Kernels()) if self._host_is_current else None

    def rehearse(self, batch: Batch, shape: StepShape) -> MicroBatching:
        """Try a step, with less at once while memory runs out. Then check attention, and score."""
        while not self._runs(batch, shape):
            fit = self._fit(shape)
            if fit.recompute and fit.rows == 1:
                raise ClankerError(
                    f"One row of {shape.row_len:,} tokens does not fit a chip, even with "
                    "recomputation. Use more chips, or a new run with a smaller size or --seq-len."
                )
            smaller = MicroBatching(max(fit.rows // 2, 1), fit.recompute or fit.rows == 1)
            self._fits[shape.rows, shape.row_len] = smaller
        plan, fit, chips = self._plan(batch, shape), self._fit(shape), len(self._devices)
        self._check_attention(self._packs(batch, plan.shape, self._edges(shape)), plan.shape)
        self.loss(batch, shape)
        if plan.recompute:
            needed = f"a row of {shape.row_len:,} tokens does not fit otherwise"
            asked = "--recompute asks for it" if self._kernels.recompute else None
            self.fallbacks["recompute"] = asked or needed
        places = plan.micro_batches * chips * fit.rows
        if places > shape.rows and shape.rows not in self._told_idle:
            self._told_idle.add(shape.rows)
            log.warning(
                "A step of %s leaves %s of the %s idle. A run keeps its batch, and a new one's "
                "default fills them.",
                *(counted(shape.rows, "row"), f"{1 - shape.rows / places:.0%}"),
                counted(chips, "chip"),
            )
        return fit

    def step(self, batch: Batch, shape: StepShape, lr_scale: float, updates_before: int) -> Outcome:
        if (plan := self._plan(batch, shape)) not in self.steps:
            self.rehearse(batch, shape)
            plan = self._plan(batch, shape)
        self._host_is_current = False
        packs = self._packs(batch, plan.shape, self._edges(shape))
        return self._run(self.steps[plan], packs, lr_scale, updates_before)

    def loss(self, batch: Batch, shape: StepShape) -> float:
        pack_shape = self._plan(batch, shape).shape
        packs = self._packs(batch, pack_shape, self._edges(shape))
        return float((self._losses(packs, pack_shape) * packs.weights).sum())

    def validate(self, batch: Batch) -> np.ndarray:
        """In the packs of a step of ordinary rows."""
        ordinary = StepShape(self._recipe.batch, self._recipe.seq_len, self._recipe.seq_len)
        shape = self._plan(batch, ordinary).shape
        edges = shape.edges_of(batch)
        return shape.scored_in(self._losses(self._packs(batch, shape, edges), shape), batch, edges)

    def sharpen(self, factor: float) -> None:
        if factor != 1:
            self._host_is_current, weights = False, self._state.weights
            for name in weights:
                if name.endswith(self._host.network.sharpened_weights):
                    weights[name] = weights[name] * np.float32(factor)

    def _fit(self, shape: StepShape) -> MicroBatching:
        if (key := (shape.rows, shape.row_len)) not in self._fits:
            chips, card = len(self._devices), card_named(self.hardware)
            rows, config = math.ceil(shape.rows / chips), self._host.network.config
            memory = ChipMemory(
                self._recipe, config.vocab_size, self._kernels.dtype.itemsize, chips=chips
            )
            chip_bytes = card.memory_gib * 2**30 if card else math.inf
            fit = memory.fit(rows, shape.row_len, chip_bytes, self._kernels.recompute)
            fit = fit or MicroBatching(1, recompute=True)
            most = min(rows, max(LONGEST_BLOCK_ROW // shape.row_len, 1))
            self._fits[key] = replace(fit, rows=min(self._micro_batch or fit.rows, most))
        return self._fits[key]

    def _plan(self, batch: Batch, shape: StepShape) -> StepPlan:
        block_len = batch.noisy.layout.block_len if batch.noisy else None
        return StepPlan.of(shape, block_len, self._fit(shape), len(self._devices))

    def _edges(self, shape: StepShape) -> Edges:
        tokens = self._fit(shape).rows * shape.row_len
        return [(at, min(at + tokens, shape.tokens)) for at in range(0, shape.tokens, tokens)]

    def _packs(self, batch: Batch, shape: PackShape, edges: Edges) -> Pack:
        return shape.packs_of(batch, edges, len(self._devices), self._host.network.config.mask_id)

    def _run(self, step: Any, packs: Pack, lr_scale: float, updates_before: int) -> Outcome:
        put = self._programs.put
        numbers = put((np.float32(lr_scale), np.float32(updates_before + 1)), EVERYWHERE)
        self._state, loss, norm = step(self._state, self._rotations, put(packs, BY_CHIP), *numbers)
        return Outcome(float(loss), float(norm))

    def _runs(self, batch: Batch, shape: StepShape) -> bool:
        """Compile and take a step whose loss is NaN, which changes nothing. False if too large."""
        if (plan := self._plan(batch, shape)) in self.steps:
            return True
        log.info("Compiling a step of rows of %s tokens.", f"{shape.row_len:,}")
        packs = self._packs(batch, plan.shape, self._edges(shape))
        try:
            step = self._programs.step(plan).compile()
            self._run(step, packs._replace(weights=packs.weights * np.nan), 0.0, 0)
        except jax.errors.JaxRuntimeError as error:
            is_kernels_own = re.search(r"\b[sv]mem\b", summary_of(error), re.IGNORECASE)
            if "RESOURCE_EXHAUSTED" not in str(error) or is_kernels_own:
                raise
            if not self._host_is_current:  # the step may have used the state up
                raise
            log.warning("The step does not fit (%s). Trying less at once.", summary_of(error))
            self._send()
            return False
        self.steps[plan] = step
        return True

    def _send(self) -> None:
        self._state = State({}, {}, {})  # so that the chips never hold two
        self._state, self._host_is_current = self._programs.placement.send(), True

    def _losses(self, packs: Pack, shape: PackShape) -> np.ndarray:
        if shape not in self._scorings:
            self._scorings[shape] = self._programs.scoring(shape).compile()
        parts = (Pack(*(each[at : at + 1] for each in packs)) for at in range(len(packs.tokens)))
        put, score, weights = self._programs.put, self._scorings[shape], self._state.weights
        results = [score(weights, self._rotations, put(part, BY_CHIP)) for part in parts]
        return np.concatenate(results, dtype=np.float64)

    def _check_attention(self, packs: Pack, shape: PackShape) -> None:
        config, dtype = self._host.network.config, JAX_TYPES[self._kernels.dtype]
        heads, first = config.n_heads // config.n_kv_heads, Pack(*(each[0, 0] for each in packs))
        error = float(
            splash_error(first, shape, heads, config.head_dim, dtype, self._platform != "tpu")
        )
        if not error <= _TOLERANCE:
            raise ClankerError(
                f"Splash attention is off by {error:.0%} here, with jax {jax.__version__}, so "
                "nothing is trained. Install the jax of requirements-dev.txt, or use a GPU."
            )


def build_xla_engine(run: OpenRun, options: SessionOptions) -> XlaEngine:
    meta, devices = run.record.data, jax.local_devices()
    is_tpu = devices[0].platform == "tpu"
    if is_tpu and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = run.folder.compile_cache() / "jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    precision = options.precision or ("bf16" if is_tpu else "fp32")
    kernels = Kernels(kernel_choice.DTYPES[precision], recompute=bool(options.recompute))
    config = network_config(run.recipe.model, meta.vocab_size, meta.mask_id, run.recipe)
    engine = XlaEngine(config, run.recipe, kernels, devices, options.micro_batch)
    log.info(
        "%s parameters on %d x %s, in %s, with jax %s.",
        f"{run.recipe.model.parameters(meta.vocab_size):,}",
        *(len(devices), engine.hardware, precision, jax.__version__),
    )
    engine.load(run.checkpoint, run.source)
    return engine
