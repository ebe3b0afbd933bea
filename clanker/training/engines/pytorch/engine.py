"""The `Engine` of our own network: one step, however many micro-batches and ranks it takes."""

import gc
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clanker.console.log import log
from clanker.devices import kernel_choice
from clanker.devices.kernel_choice import tf32_products
from clanker.errors import ClankerError, summary_of
from clanker.evaluation.bound import token_losses
from clanker.model import Batch, Kernels, Network, Runner, initialize, initialize_adapter
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.loading import load_weights, network_config
from clanker.recipe.memory import Memory, MicroBatching
from clanker.recipe.schema import Recipe, StepShape
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.run_folder.checkpoint import Checkpoint
from clanker.run_folder.tensors import named_weights
from clanker.training.engines.pytorch.kernel_check import KernelCheck
from clanker.training.engines.pytorch.state import TrainingState
from clanker.training.engines.pytorch.stepping import SteppingEngine, device_of
from clanker.training.ranks import Ranks

_CPU_TOKENS = 4096  # more only falls out of the caches
_CAPACITY_MARGINS = (1.25, 2.0)  # over the mean length of the noisy stream
_GRID = 16  # capacities are rounded up to sixteenths
_MOST_REDUCED = 0.8  # a larger capacity saves too little to compile for


def noisy_capacities(noisy_share: float) -> list[float]:
    """The lengths to compile a noisy stream at, as shares of the clean one's, the largest first.

    Only answers are copied into it, so on conversations it is far shorter than the clean one.
    """
    shares = {math.ceil(noisy_share * margin * _GRID) / _GRID for margin in _CAPACITY_MARGINS}
    return [1.0, *sorted((share for share in shares if 0 < share <= _MOST_REDUCED), reverse=True)]


class TorchEngine(SteppingEngine):
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        kernels: Kernels,
        ranks: Ranks = Ranks(),  # noqa: B008
        micro_batch: int | None = None,
        check: KernelCheck | None = None,
    ) -> None:
        """With a `check`, each new shape of micro-batch is tried against fp32 before it is used."""
        if recipe.narrow_residual and kernels.dtype == torch.bfloat16:  # fp16 lacks the range
            kernels = replace(kernels, residual=kernels.dtype)
        super().__init__(network, recipe, kernels, ranks)
        self.network, self._micro_batch, self._check = network, micro_batch, check
        self.fits: dict[tuple[int, int], MicroBatching] = {}
        self._capacities: dict[StepShape, list[float]] = {}
        self._parallel: torch.nn.parallel.DistributedDataParallel | None = None

    @property
    def fallbacks(self) -> dict[str, str]:
        taken = dict(self._check.fallbacks) if self._check else {}
        if lengths := sorted({length for (_, length), fit in self.fits.items() if fit.recompute}):
            rows = " or ".join(f"{length:,}" for length in lengths)
            cause = f"a row of {rows} tokens does not fit otherwise"
            taken["recompute"] = "--recompute asks for it" if self.kernels.recompute else cause
        return taken

    def state(self) -> TrainingState:
        return TrainingState(named_weights(self.network, trainable_only=True), self.optimizer.state)

    def load(self, checkpoint: Checkpoint | None, parent: ModelFiles | None) -> None:
        if parent is not None:
            load_weights(self.network, parent)
        if checkpoint is not None:
            self.state().restore(checkpoint)
            return
        for tensor in self.optimizer.state.values():
            tensor.zero_()
        if parent is not None:
            knows_mask = self.network.config.lora and parent.knows_mask
            initialize_adapter(self.network, self._recipe.seed, knows_mask)
        else:
            initialize(self.network, self._recipe.optimizer.init, self._recipe.seed)

    def synchronize(self) -> None:
        """The first call joins the ranks. Until then each can find its own micro-batch size."""
        if self._ranks.count == 1:
            return
        weights = named_weights(self.network, trainable_only=self._parallel is not None)
        for tensor in (*weights.values(), *self.optimizer.state.values()):
            torch.distributed.broadcast(tensor, 0)
        if self._parallel is None:
            self.network.zero_grad()
            self._parallel = torch.nn.parallel.DistributedDataParallel(
                self.network, init_sync=False, gradient_as_bucket_view=True
            )

    def rehearse(self, batch: Batch, shape: StepShape) -> MicroBatching:
        """`batch` also decides the lengths of noisy stream that are compiled, and each is tried."""
        self._capacities[shape] = noisy_capacities(batch.noisy_share)
        batch = batch.worst_case_for_memory(target=int(self.network.config.mask_id == 0))
        try:
            self._gradients(batch, shape, rehearsal=True)
        except ClankerError:
            raise
        except Exception as error:
            if self.kernels.compiler is None or self._check is None:
                raise
            self._check.fall_back("uncompiled", f"the compiler failed ({summary_of(error)})")
            self.fits.clear()
            self.kernels = replace(self.kernels, compiler=None)
            self._gradients(batch, shape, rehearsal=True)
        return self.micro_batching(shape)

    def sharpen(self, factor: float) -> None:
        self.network.sharpen(factor)

    def validate(self, batch: Batch) -> np.ndarray:
        return token_losses(self.network, self._eval_kernels, batch, self._ranks.share_of).numpy()

    def runner(self) -> Runner:
        return Runner(self.network, self._eval_kernels)

    @property
    def _eval_kernels(self) -> Kernels:
        return replace(self.kernels, compiler=None, recompute=False)

    def micro_batching(self, shape: StepShape) -> MicroBatching:
        key = (shape.rows, shape.row_len)
        if key not in self.fits:
            rows, recompute = max(len(self._ranks.share_of(shape.rows)), 1), self.kernels.recompute
            if self._micro_batch or self.device.type != "cuda":
                tokens = (self._micro_batch or 0) * self._recipe.seq_len or _CPU_TOKENS
                self.fits[key] = MicroBatching(
                    self._largest_divisor(rows, tokens // shape.row_len), recompute
                )
            else:
                vocab_size = self.network.config.vocab_size
                recipe = replace(self._recipe, narrow_residual=self.kernels.residual is not None)
                memory = Memory(recipe, vocab_size, self.kernels.dtype.itemsize, self.is_compiled)
                card_bytes = torch.cuda.get_device_properties(self.device).total_memory
                fit = memory.fit(rows, shape.row_len, card_bytes, recompute)
                self.fits[key] = fit or MicroBatching(1, recompute=True)
        return self.fits[key]

    def _largest_divisor(self, rows: int, most: int) -> int:
        """Compiled code wants micro-batches of one size."""
        most = min(max(most, 1), rows)
        return next(n for n in range(most, 0, -1) if self.kernels.compiler is None or rows % n == 0)

    def _gradients(self, batch: Batch, shape: StepShape, rehearsal: bool = False) -> Tensor:
        """Fill in the gradients, with less at once each time that memory runs out."""
        while True:
            try:
                with tf32_products(self.device):
                    self._check_kernels(batch, shape)
                    return self._accumulate(batch, shape, rehearsal)
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the tensors that its traceback holds
            gc.collect()
            torch.cuda.empty_cache()
            self._shrink(shape)

    def _check_kernels(self, batch: Batch, shape: StepShape) -> None:
        if self._check is None:
            return
        for trial in self._trials(batch, shape):
            kernels = replace(self.kernels, recompute=self.micro_batching(shape).recompute)
            checked = self._check.checked(kernels, trial, shape)
            self.kernels = replace(checked, recompute=self.kernels.recompute)
            if checked.compiler != kernels.compiler:  # uncompiled, a token takes more memory
                self.fits.clear()
                return

    def _trials(self, batch: Batch, shape: StepShape) -> list[Batch]:
        """The first micro-batch, in each shape that a micro-batch can have."""
        first = next(self._micro_batches(batch, shape))
        return [first.with_capacity(capacity) for capacity in self._capacities_in(shape)]

    def _capacities_in(self, shape: StepShape) -> list[float]:
        return self._capacities.get(shape, [1.0]) if self.kernels.compiler else [1.0]

    def _accumulate(self, batch: Batch, shape: StepShape, rehearsal: bool) -> Tensor:
        kernels = replace(self.kernels, recompute=self.micro_batching(shape).recompute)
        parts = list((self._trials if rehearsal else self._micro_batches)(batch, shape))
        if kernels.compiler is None and not rehearsal:  # only compiled code needs one shape
            parts = [part.without_padding() for part in parts]
        self.network.zero_grad(set_to_none=False)
        total = self.network.head.new_zeros(())
        for part in parts:
            shared = self._parallel is not None and part is parts[-1]
            with nullcontext() if shared or self._parallel is None else self._parallel.no_sync():
                # DDP takes the mean over ranks, and the parts of a step add up.
                weighted = part.scaled(self._ranks.count)
                loss = (self._parallel or self.network)(weighted.to(self.device), kernels)
                try:
                    loss.backward()
                except torch.OutOfMemoryError:
                    if not shared:
                        raise
                    raise ClankerError(
                        "Memory ran out while the ranks were exchanging gradients, which cannot "
                        "be retried. Run the command again with a smaller --micro-batch."
                    ) from None
            total += loss.detach()
        return total / self._ranks.count

    def _micro_batches(self, batch: Batch, shape: StepShape) -> Iterator[Batch]:
        mine, count = self._ranks.share_of(shape.rows), self.micro_batching(shape).rows
        if not mine:  # DDP still needs this rank's backward pass
            yield batch.part(0, shape.row_len).scaled(0)
        for row in mine[::count]:
            part = batch.part(row * shape.row_len, min(row + count, mine.stop) * shape.row_len)
            enough = [each for each in self._capacities_in(shape) if each >= part.noisy_share]
            yield part.with_capacity(min(enough)) if enough else part

    def _shrink(self, shape: StepShape) -> None:
        fit = self.micro_batching(shape)
        if fit.rows > 1:
            rows = len(self._ranks.share_of(shape.rows))
            fit = replace(fit, rows=self._largest_divisor(rows, fit.rows // 2))
            log.warning("Out of memory. The micro-batch is now %d.", fit.rows)
        elif not fit.recompute:
            fit = replace(fit, recompute=True)
            log.warning("Out of memory. Activations are now recomputed.")
        else:
            raise ClankerError(
                f"One row of {shape.row_len:,} tokens does not fit this device, even with "
                "recomputation. Use a larger card, or a new run with a smaller size or --seq-len."
            )
        self.fits[shape.rows, shape.row_len] = fit


def build_engine(
    run: OpenRun, options: SessionOptions, device_type: str, ranks: Ranks
) -> TorchEngine:
    """Rank 0 gets the run's weights. The others are sent them later."""
    device = device_of(device_type, ranks)
    meta, major = run.record.data, kernel_choice.capability(device)
    config = network_config(run.recipe.model, meta.vocab_size, meta.mask_id, run.recipe)
    precision, reason = kernel_choice.choose_precision(major, options.precision)
    compiled = options.compile == "on" or (options.compile is None and device.type == "cuda")
    if compiled:  # beside the runs, so that the next session finds it
        kernel_choice.keep_compiled_code_in(run.folder.compile_cache())
    wanted = kernel_choice.fastest_kernels(major, precision, compiled)
    check = KernelCheck(config, device)
    kernels = replace(check.available(wanted, major), recompute=bool(options.recompute))
    log.info(
        "%s parameters on %d x %s, in %s (%s), %s.",
        f"{run.recipe.model.parameters(meta.vocab_size):,}",
        *(ranks.count, device.type, precision, reason),
        "compiled" if kernels.compiler else "uncompiled",
    )
    network = Network.to_train(config, device, kernels.dtype)
    engine = TorchEngine(network, run.recipe, kernels, ranks, options.micro_batch, check)
    if ranks.leads:
        engine.load(run.checkpoint, run.source)
        engine.host_copy()  # now, since pinning it would delay a save that a signal hurries
    else:
        for weight in engine.network.parameters():
            weight.detach().zero_()
    return engine
