"""What the engine on JAX does not train, told without JAX and before any data is prepared."""

from clanker.errors import UsageError
from clanker.recipe.memory import ChipMemory
from clanker.recipe.schema import Recipe

LONGEST_BLOCK_ROW = 2**15  # its attention codes a key's place and a block's number in 31 bits


def check_trains_on_xla(recipe: Recipe, precision: str | None = None) -> None:
    block_rows = [recipe.step_shape(s).row_len for s in recipe.stages if s.kind.block_len(s)]
    lacks = {
        f"--recipe {recipe.base}": recipe.drafter or recipe.adapter_rank,
        "--lora-rank": recipe.lora_rank,
        "a stage's distill": any(stage.distill for stage in recipe.stages),
        f"blocks in rows of over {LONGEST_BLOCK_ROW:,} tokens": max(block_rows, default=0)
        > LONGEST_BLOCK_ROW,
        "--precision fp16": precision == "fp16",
    }
    for name in filter(lacks.get, lacks):
        raise UsageError(
            f"A TPU does not train {name}. It trains all the weights of default, plain, adapt, "
            "causal and blocks, in bf16 or fp32. For the rest, use a GPU or --device cpu."
        )


def check_fits_chips(recipe: Recipe, vocab_size: int, chips: int, chip_gib: float) -> None:
    """Only what is past a chip's whole memory is refused. The compiler judges a near miss."""
    row_len = max(recipe.step_shape(stage).row_len for stage in recipe.stages)
    needed_gib = ChipMemory(recipe, vocab_size, chips=chips).peak_bytes(row_len, True) / 2**30
    if needed_gib > chip_gib:
        raise UsageError(
            f"This model needs about {needed_gib:.1f} GiB of each chip, and one has {chip_gib:g}. "
            f"`clanker plan --gpu TPU-v5e-{chips}` says what fits."
        )
