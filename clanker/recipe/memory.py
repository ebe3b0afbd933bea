"""An estimate of a GPU's peak memory in training, and the micro-batch that follows from it.

`python -m benchmarks.cuda_code` holds the estimate to a count of the compiled code's buffers.
"""

from dataclasses import dataclass

from clanker.recipe.costs import state_bytes
from clanker.recipe.schema import Recipe

USABLE_SHARE = 0.88  # of a card; the rest goes to the CUDA context and to fragmentation
_HEAD_CHUNK_ROWS = 2048
_BACKWARD_FACTOR = 1.25  # a layer's backward pass at its peak, over what its forward pass keeps


@dataclass(frozen=True)
class MicroBatching:
    """How a step's rows go through one GPU."""

    rows: int
    recompute: bool = False


@dataclass(frozen=True)
class Memory:
    """For the recipe's costliest stage, with every position scored."""

    recipe: Recipe
    vocab_size: int
    number_bytes: int = 2  # of the products' type
    compiled: bool = True

    def peak_bytes(self, tokens: int, recompute: bool) -> float:
        shape = self.recipe.model
        layer = self._kept_per_token() * tokens + self._narrowed_weights() / shape.n_layers
        if not recompute:
            return self._resident() + shape.n_layers * layer + self._at_head(tokens)
        inputs = shape.n_layers * self._streams * self._residual_bytes * shape.d_model * tokens
        return self._resident() + inputs + max(self._at_head(tokens), _BACKWARD_FACTOR * layer)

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
    def _is_frozen(self) -> bool:
        return bool(self.recipe.adapter_rank)

    @property
    def _block_len(self) -> int:
        stages = [stage for stage in self.recipe.stages if stage.objective == "block"]
        return max((stage.block_len or 8 for stage in stages), default=0)

    @property
    def _streams(self) -> int:
        return 2 if self._block_len else 1

    @property
    def _residual_bytes(self) -> int:
        return self.number_bytes if self.recipe.narrow_residual else 4

    def _resident(self) -> int:
        """Weights, gradients and the optimizer's state."""
        recipe, shape = self.recipe, self.recipe.model
        gradients = 4 * recipe.trainable_parameters(self.vocab_size)
        trained = state_bytes(recipe, self.vocab_size) + gradients
        if not self._is_frozen:
            return trained
        matrices = shape.block_matrix_parameters()
        others = shape.parameters(self.vocab_size) - matrices
        return trained + self.number_bytes * matrices + 4 * others

    def _narrowed_weights(self) -> int:
        """The copies in the products' type, which each stream keeps for its backward pass."""
        if self._is_frozen or self.number_bytes == 4:
            return 0
        return self._streams * self.number_bytes * self.recipe.model.block_matrix_parameters()

    def _kept_per_token(self) -> int:
        """What one layer keeps for the backward pass."""
        shape, narrow = self.recipe.model, self.number_bytes
        queries, keys = shape.n_heads * shape.head_dim, shape.n_kv_heads * shape.head_dim
        normed = queries + keys if shape.qk_norm else 0
        kept = 2 * narrow * (queries + keys)  # q, k, v and attention's output
        if self.compiled:
            kept += (self._residual_bytes + 3 * narrow) * shape.d_model
            kept += narrow * (normed + 3 * shape.d_ff)
        else:  # each norm also keeps its input and its output in fp32, and SiLU its output
            kept += (16 + 2 * narrow) * shape.d_model + 8 * normed + 4 * narrow * shape.d_ff
        near = narrow * shape.n_heads * 2 * self._block_len  # block attention's nearest weights
        if self._is_frozen:  # the clean stream has no gradient, and keeps only keys and values
            return kept + near + 2 * narrow * keys
        return self._streams * kept + near

    def _at_head(self, tokens: int) -> int:
        width, narrow = self.recipe.model.d_model, self.number_bytes
        table, chunk = self.vocab_size * width, self.vocab_size * _HEAD_CHUNK_ROWS
        scoring = 2 * narrow if self.compiled else 4 + 2 * narrow
        if self._is_frozen:  # the table has no gradient, and a chunk has the teacher's logits too
            head = narrow * table + 2 * scoring * chunk
        else:
            head = (4 + 2 * narrow) * table + scoring * chunk
        return head + self._streams * (12 + 2 * narrow) * width * tokens
