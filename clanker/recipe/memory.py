"""An estimate of a GPU's peak memory in training, and the micro-batch that follows from it.

`python -m benchmarks.cuda_code` holds the estimate to a count of the compiled code's buffers.
"""

from dataclasses import dataclass, replace

from clanker.recipe.flops import state_bytes
from clanker.recipe.schema import Recipe

USABLE_SHARE = 0.88  # of a card; the rest goes to the CUDA context and to fragmentation
_HEAD_CHUNK_ROWS = 2048
_CHIP_TOKENS = 8192
_DRAFT_CHUNK_TOKENS, _DRAFT_CHUNK_LOGITS = 1024, 2**26
_BACKWARD_FACTOR = 1.25  # a layer's backward pass at its peak, over what its forward pass keeps


@dataclass(frozen=True)
class MicroBatching:
    """How a step's rows go through one GPU."""

    rows: int
    recompute: bool = False


@dataclass(frozen=True)
class Memory:
    """For the recipe's stage that needs the most memory, with every position scored."""

    recipe: Recipe
    vocab_size: int
    number_bytes: int = 2  # of the products' type
    compiled: bool = True

    def peak_bytes(self, tokens: int, recompute: bool) -> float:
        shape = self.recipe.model
        layer = self._kept_per_token() * tokens + self._downcast_weights() / shape.n_layers
        if not recompute:
            return self.resident() + shape.n_layers * layer + self._at_head(tokens)
        inputs = shape.n_layers * self._streams * self._residual_bytes * shape.d_model * tokens
        return self.resident() + inputs + max(self._at_head(tokens), _BACKWARD_FACTOR * layer)

    def fit(
        self, rows: int, row_len: int, card_bytes: float, recompute: bool = False
    ) -> MicroBatching | None:
        """The most rows at once that divide `rows`. Recomputation is the last resort."""
        for recomputing in (True,) if recompute else (False, True):
            for count in range(rows, 0, -1):
                needed = self.peak_bytes(count * row_len, recomputing)
                if rows % count == 0 and needed <= USABLE_SHARE * card_bytes:
                    return MicroBatching(count, recomputing)
        return None

    @property
    def _block_len(self) -> int:
        return max(stage.kind.block_len(stage) or 0 for stage in self.recipe.stages)

    @property
    def _streams(self) -> int:
        return 2 if self._block_len else 1

    @property
    def _residual_bytes(self) -> int:
        return self.number_bytes if self.recipe.narrow_residual else 4

    def resident(self) -> int:
        """Weights, gradients and the optimizer's state."""
        recipe, shape = self.recipe, self.recipe.model
        gradients = 4 * recipe.trainable_parameters(self.vocab_size)
        trained = state_bytes(recipe, self.vocab_size) + gradients
        if not recipe.freezes_parent:
            return trained
        matrices = shape.block_matrix_parameters()
        others = shape.parameters(self.vocab_size) - matrices
        return trained + self.number_bytes * matrices + 4 * others

    def _downcast_weights(self) -> int:
        """The copies in the products' type, which each stream keeps for its backward pass."""
        if self.recipe.freezes_parent or self.number_bytes == 4:
            return 0
        return self._streams * self.number_bytes * self.recipe.model.block_matrix_parameters()

    def _kept_per_token(self) -> int:
        """What one layer keeps for the backward pass."""
        shape, size = self.recipe.model, self.number_bytes
        queries, keys = shape.n_heads * shape.head_dim, shape.n_kv_heads * shape.head_dim
        normed = queries + keys if shape.qk_norm else 0
        kept = 2 * size * (queries + keys)  # q, k, v and attention's output
        if self.compiled:
            kept += (self._residual_bytes + 3 * size) * shape.d_model
            kept += size * (normed + 3 * shape.d_ff)
        else:  # each norm also keeps its input and its output in fp32, and SiLU its output
            kept += (16 + 2 * size) * shape.d_model + 8 * normed + 4 * size * shape.d_ff
        near = size * shape.n_heads * 2 * self._block_len  # block attention's nearest weights
        if self.recipe.trains_noisy_only:  # the clean stream keeps only its keys and values
            return kept + near + 2 * size * keys
        return self._streams * kept + near

    def _at_head(self, tokens: int) -> int:
        width, size = self.recipe.model.d_model, self.number_bytes
        table, chunk = self.vocab_size * width, self.vocab_size * _HEAD_CHUNK_ROWS
        scoring = 2 * size if self.compiled else 4 + 2 * size
        if self.recipe.freezes_parent:  # no gradient for the table, but perhaps a teacher's logits
            has_teacher = any(stage.distill for stage in self.recipe.stages)
            head = size * table + (1 + has_teacher) * scoring * chunk
        else:
            head = (4 + 2 * size) * table + scoring * chunk
        return head + self._streams * (12 + 2 * size) * width * tokens


@dataclass(frozen=True)
class ChipMemory(Memory):
    """One chip of a TPU. It is arithmetic alone, which no compiler's count has confirmed."""

    chips: int = 1

    def fit(
        self, rows: int, row_len: int, card_bytes: float, recompute: bool = False
    ) -> MicroBatching | None:
        """Short rows share a pass until that fills the chip's arithmetic."""
        counts = range(min(max(_CHIP_TOKENS // row_len, 1), rows), 0, -1)
        return super().fit(next(n for n in counts if rows % n == 0), row_len, card_bytes, recompute)

    def peak_bytes(self, tokens: int, recompute: bool) -> float:
        """What a layer keeps is stored unfused, and what is recomputed is fused."""
        return Memory.peak_bytes(replace(self, compiled=recompute), tokens, recompute)

    def resident(self) -> int:
        """Its share of the state and of two gradients, and the whole tables with their own."""
        shape, gradient = self.recipe.model, 4 * self.recipe.trainable_parameters(self.vocab_size)
        tables = (1 if shape.tie_embeddings else 2) * 8 * self.vocab_size * shape.d_model
        return (super().resident() + gradient) // self.chips + tables

    def _kept_per_token(self) -> int:
        """By a count of its traced step, JAX keeps more of each norm in fp32 than torch does."""
        more = 0 if self.compiled else 20 * self.recipe.model.d_model * self._streams
        return super()._kept_per_token() + more

    def _at_head(self, tokens: int) -> int:
        logits = 12 * self.vocab_size * _HEAD_CHUNK_ROWS
        return logits + self._streams * 16 * self.recipe.model.d_model * tokens


@dataclass(frozen=True)
class DrafterMemory(Memory):
    """The parent reads a row with no gradient. The drafter then takes its blocks in chunks."""

    compiled: bool = False

    def fit(
        self, rows: int, row_len: int, card_bytes: float, recompute: bool = False
    ) -> MicroBatching | None:
        fits = self.peak_bytes(row_len, False) <= USABLE_SHARE * card_bytes
        return MicroBatching(1) if fits else None

    def resident(self) -> int:
        recipe = self.recipe
        assert recipe.drafter is not None
        trained = state_bytes(recipe, 0) + 4 * recipe.trainable_parameters(0)
        return trained + self.number_bytes * recipe.drafter.parent.parameters

    def peak_bytes(self, tokens: int, recompute: bool) -> float:
        drafter, shape, size = self.recipe.drafter, self.recipe.model, self.number_bytes
        assert drafter is not None
        features = len(drafter.target_layers) * shape.d_model * tokens
        chunk = min(_DRAFT_CHUNK_TOKENS, _DRAFT_CHUNK_LOGITS // drafter.parent.vocab_size)
        reading = size * (3 * features + tokens * drafter.parent.vocab_size)
        keys = 2 * size * shape.n_heads * shape.head_dim * (tokens + chunk)
        layers = shape.n_layers * (self._kept_per_token() * chunk + keys)
        head = (8 + size) * chunk * drafter.parent.vocab_size
        weights = size * self.recipe.trainable_parameters(0)
        return self.resident() + max(reading, 2 * size * features + weights + layers + head)

    @property
    def _streams(self) -> int:
        return 1
