"""What a plan needs to know of a parent, and the parents that `plan` suggests without a network."""

from dataclasses import dataclass

from clanker.recipe.schema import ParentOutline, Recipe, Shape, Stage


@dataclass(frozen=True)
class KnownParent:
    name: str
    shape: Shape
    vocab_size: int = 49_152
    planned_context: int = 8192
    recipe: Recipe | None = None
    stage: Stage = Stage(until=1.0, objective="causal")
    own_outline: ParentOutline | None = None  # where `shape` is only the nearest of ours
    is_fine_tune: bool = False

    @property
    def outline(self) -> ParentOutline:
        return self.own_outline or ParentOutline.of(self.shape, self.vocab_size)


# From their configs, the better one first.
PARENTS = (
    KnownParent(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        Shape(2048, 24, 32, 32, 64, 8192, False, True, 1e-5, 130_000.0, 1.0),
    ),
    KnownParent(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        Shape(960, 32, 15, 5, 64, 2560, False, True, 1e-5, 100_000.0, 1.0),
    ),
)
