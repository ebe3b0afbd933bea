"""What a recipe takes in arithmetic and disk, worked out without building the network."""

from typing import TYPE_CHECKING

from clanker.recipe.objectives import Work
from clanker.recipe.schema import Recipe

if TYPE_CHECKING:
    from clanker.model import Batch


def step_flops(recipe: Recipe, vocab_size: int, clean: Work, noisy: Work) -> float:
    """A weight takes 2 FLOPs a token forward, 2 for its input's gradient, and 2 for its own."""
    shape = recipe.model
    blocks, head = shape.block_matrix_parameters(), vocab_size * shape.d_model
    attention = 2 * shape.n_layers * shape.n_heads * shape.head_dim
    if drafter := recipe.drafter:
        parent = drafter.parent
        parent_scores = 2 * parent.n_layers * parent.d_model * clean.pairs
        reading = 2 * (parent.active_parameters * clean.tokens + parent_scores)
        keys = 2 * shape.n_layers * shape.n_kv_heads * shape.head_dim
        context = (4 * len(drafter.target_layers) * shape.d_model + 6 * keys) * shape.d_model
        drafting = 6 * (blocks * noisy.tokens + attention * noisy.pairs) + 4 * head * noisy.scored
        return reading + context * clean.tokens + drafting

    def flops(work: Work, has_backward: bool) -> float:
        products, scores = blocks * work.tokens + head * work.scored, attention * work.pairs
        if not has_backward:
            return 2 * (products + scores)
        return (4 if recipe.freezes_parent else 6) * products + 6 * scores

    adapted = noisy.tokens + (0 if recipe.trains_noisy_only else clean.tokens)
    adapter, teacher = 6 * recipe.adapter_parameters() * adapted, 2 * head * noisy.distilled
    return flops(clean, not recipe.trains_noisy_only) + flops(noisy, True) + adapter + teacher


def batch_flops(recipe: Recipe, vocab_size: int, batch: "Batch") -> float:
    clean, noisy = Work(len(batch.tokens), len(batch.scored), batch.spans.pairs()), Work()
    if examples := getattr(batch, "examples", ()):
        block_len, count = examples[0].weights.shape[1] + 1, sum(len(e.anchors) for e in examples)
        pairs = block_len * sum(float(example.anchors.sum()) for example in examples)
        noisy = Work(count * block_len, count * (block_len - 1), pairs)
    if (stream := batch.noisy) is not None:
        distilled = 0 if stream.distilled is None else len(stream.scored)
        noisy = Work(stream.tokens.numel(), len(stream.scored), stream.layout.pairs(), distilled)
    return step_flops(recipe, vocab_size, clean, noisy)


def state_bytes(recipe: Recipe, vocab_size: int) -> int:
    """The trainable weights and the optimizer's state: the size of a checkpoint."""
    parameters = recipe.trainable_parameters(vocab_size)
    matrices = parameters if recipe.freezes_parent else recipe.model.block_matrix_parameters()
    with_one_moment = matrices if recipe.optimizer.kind == "muon" else 0
    return 4 * (3 * parameters - with_one_moment)
