"""The kinds of model, one for each objective: its cost, its modes, its card and its exports.

Other code asks `stage.kind` for one of these facts, and never which kind it has. Nothing here loads
torch until an objective is built, so plans, uploads and exports to `transformers` need none.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from clanker.errors import UsageError

if TYPE_CHECKING:
    from clanker.model import Draft, Masking, Objective, Training
    from clanker.recipe.schema import Stage

ObjectiveName = Literal["causal", "diffusion", "block", "draft"]
NO_LANGUAGE_MODEL = (
    "A drafter is no language model: its text and its scores are its parent's. "
    "`clanker eval --speed` measures what it gains."
)
_DENOISING = ("ancestral", "confidence", "threshold")
_CAUSAL_GGUF = {name: name for name in ("llama", "qwen3", "qwen2", "smollm3")} | {
    "mistral": "llama"
}
_DIFFUSION_GGUF = {"llama": "llada", "mistral": "llada", "qwen3": "rnd1", "qwen2": "dream"}


@dataclass(frozen=True)
class Work:
    """What one stream of a step computes."""

    tokens: float = 0.0
    scored: float = 0.0
    pairs: float = 0.0  # of queries and keys that attend to each other
    distilled: float = 0.0  # scored positions whose target takes a second pass through the head


class Kind(ABC):
    description: str  # the first sentence of the model card
    tags: tuple[str, ...]  # on the Hub
    score_name: str  # what `eval` calls its loss
    denoises: bool  # if not, its loss is the exact likelihood
    has_causal_mode: bool  # if so, `transformers` and llama.cpp run it as a stock causal model
    fills_gaps: bool
    strategies: tuple[str, ...]  # of sampling
    default_strategies: tuple[str, str]  # on a CPU, and on a GPU
    gguf_architectures: Mapping[str, str]  # by the model type of `transformers`
    own_settings: tuple[str, ...] = ()  # the fields of a stage that other kinds must not set

    @abstractmethod
    def objective(self, stage: "Stage", **shared: Any) -> "Objective":
        """`shared` holds the fields that every `Objective` has."""

    def training(self, stage: "Stage", **shared: Any) -> "Training":
        return self.objective(stage, **shared)

    @abstractmethod
    def work(self, stage: "Stage", span: float) -> tuple[Work, Work]:
        """An estimate for one token in spans of that length: the clean stream, and the noisy."""

    def block_len(self, stage: "Stage") -> int | None:
        """The length of the noisy stream's blocks. None if there is no such stream."""
        return None


class CausalKind(Kind):
    description = "An autoregressive language model, trained with clankerDiffusion."
    tags = ()
    score_name = "Exact loss"
    denoises, has_causal_mode, fills_gaps = False, True, False
    strategies = ("causal", *_DENOISING)  # all alike, with one token at a time
    default_strategies = ("causal", "causal")
    gguf_architectures = _CAUSAL_GGUF

    def objective(self, stage: "Stage", **shared: Any) -> "Objective":
        from clanker.model import Causal

        return Causal(**shared)

    def work(self, stage: "Stage", span: float) -> tuple[Work, Work]:
        return Work(1, 1, span / 2), Work()


class DiffusionKind(Kind):
    description = "A masked-diffusion language model, trained with clankerDiffusion."
    tags = ("diffusion-language-model", "masked-diffusion")
    score_name = "Bound, given each span's length,"
    denoises, has_causal_mode, fills_gaps = True, False, True
    strategies = _DENOISING
    default_strategies = ("ancestral", "ancestral")
    gguf_architectures = _DIFFUSION_GGUF

    def objective(self, stage: "Stage", **shared: Any) -> "Objective":
        from clanker.model import Diffusion

        return Diffusion(**shared, masking=_masking(stage))

    def work(self, stage: "Stage", span: float) -> tuple[Work, Work]:
        return Work(1, sum(stage.mask_rates) / 2, span), Work()


class BlockKind(Kind):
    description = (
        "A block-diffusion language model, trained with clankerDiffusion, which also decodes it "
        "several tokens a pass (`--strategy speculative`)."
    )
    tags = ("diffusion-language-model", "block-diffusion")
    score_name = "Block bound"
    denoises, has_causal_mode, fills_gaps = True, True, False
    strategies = ("causal", "speculative", *_DENOISING)
    # Both write the same text. On a CPU a pass costs by the token, so drafts do not pay.
    default_strategies = ("causal", "speculative")
    gguf_architectures = _CAUSAL_GGUF
    own_settings = ("block_len", "causal_weight", "draft_share", "distill")

    def objective(self, stage: "Stage", **shared: Any) -> "Objective":
        from clanker.model import BlockDiffusion

        values = {name: getattr(stage, name) for name in self.own_settings}
        given = {name: value for name, value in values.items() if value is not None}
        return BlockDiffusion(**shared, masking=_masking(stage), **given)

    def work(self, stage: "Stage", span: float) -> tuple[Work, Work]:
        masked = sum(stage.mask_rates) / 2
        masked += (stage.draft_share or 0) * (1 - masked)
        clean = Work(1, 0 if stage.causal_weight == 0 else 1, span / 2)
        return clean, Work(1, masked, span / 2, masked if stage.distill else 0)

    def block_len(self, stage: "Stage") -> int:
        return 8 if stage.block_len is None else stage.block_len


class DraftKind(Kind):
    description = (
        "A block-diffusion drafter in DFlash's form, trained with clankerDiffusion. It guesses its "
        "parent's next tokens, and an engine checks them, so the text stays the parent's."
    )
    tags = ("dflash", "speculative-decoding", "block-diffusion")
    score_name = "Draft loss"
    denoises, has_causal_mode, fills_gaps = True, True, False
    strategies = ("speculative", "causal")
    default_strategies = ("speculative", "speculative")
    own_settings = ("block_len", "anchor_share", "place_decay", "head_tokens")

    def objective(self, stage: "Stage", **shared: Any) -> "Objective":
        raise UsageError(NO_LANGUAGE_MODEL)

    def training(self, stage: "Stage", **shared: Any) -> "Draft":
        from clanker.model import Draft

        values: dict[str, Any] = {n: getattr(stage, n) for n in ("anchor_share", "place_decay")}
        given = {name: value for name, value in values.items() if value is not None}
        return Draft(block_len=self.block_len(stage), **given)

    def work(self, stage: "Stage", span: float) -> tuple[Work, Work]:
        """The parent's stream, and the drafter's blocks, if every token is scored."""
        anchors, block_len = stage.anchor_share or 0.25, self.block_len(stage)
        tokens = anchors * block_len
        return Work(1, 1, span / 2), Work(tokens, tokens - anchors, tokens * span / 2)

    def block_len(self, stage: "Stage") -> int:
        return 8 if stage.block_len is None else stage.block_len


KINDS: dict[ObjectiveName, Kind] = {
    "diffusion": DiffusionKind(),
    "causal": CausalKind(),
    "block": BlockKind(),
    "draft": DraftKind(),
}
STRATEGIES = list(dict.fromkeys(name for kind in KINDS.values() for name in kind.strategies))


def objective_of(
    stage: "Stage",
    mask_id: int,
    eot_id: int,
    learns_edges: bool = True,
    start_id: int | None = None,
) -> "Objective":
    return stage.kind.objective(
        stage, mask_id=mask_id, eot_id=eot_id, learns_edges=learns_edges, start_id=start_id
    )


def _masking(stage: "Stage") -> "Masking":
    from clanker.model import Masking

    return Masking(stage.mask_rates, flat=stage.weighting == "flat")
