"""A drafter's defaults, which follow from its parent's outline."""

import math
from dataclasses import dataclass, replace

from clanker.errors import UsageError
from clanker.recipe.schema import DrafterSettings, ParentOutline, Shape
from clanker.serialization.tables import Table, to_table

_MOST_LAYERS, _FEWEST_LAYERS = 5, 2
_MOST_PARAMETERS = 250e6  # so that an 8B parent and its drafter's state fit a 24 GB card
_PARENT_LAYERS_PER_LAYER = 6  # a deeper drafter would take too much of each round
_WIDEST_MLP = 4096
_MOST_HEADS, _MOST_KV_HEADS = 16, 8
_WIDE = 3584  # from here on, `fc` would outweigh a layer


@dataclass(frozen=True)
class PublishedTable:
    """What a published drafter settles of the recipe that goes on from it."""

    fields: Table
    block_len: int
    parent_layers: int | None  # of the model that it was made for, if it says
    vocab_size: int | None

    def check(self, parent: ParentOutline, asked: Table) -> None:
        pairs = {
            "a width of": (self.fields["model"]["d_model"], parent.d_model),
            "a depth of": (self.parent_layers, parent.n_layers),
            "a vocabulary of": (self.vocab_size, parent.vocab_size),
        }
        for what, (its, parents) in pairs.items():
            if its not in (None, parents):
                raise UsageError(
                    f"The drafter was made for a model with {what} {its}, and --parent has "
                    f"{parents}. It can only go on for that model, or a fine-tune of it."
                )
        for table in ("model", "drafter"):
            for name, value in self.fields[table].items():
                if asked.get(table, {}).get(name, value) != value:
                    raise UsageError(f"{name} comes from the drafter: leave the option out.")


def drafter_defaults(
    parent: ParentOutline, context: int, seq_len: int | None, ranks: int, on_cpu: bool
) -> Table:
    """The part of a recipe's table that is a drafter's own. `seq_len` is the user's, if given."""
    usual_len, usual_rows = (512, 2) if on_cpu else (2048, 8)
    seq_len = max(seq_len or min(usual_len, context), 1)
    rows = max(round(usual_rows * usual_len / seq_len), 1)
    features = target_layers(parent.n_layers, 5 if parent.d_model < _WIDE else 3)
    settings = DrafterSettings(
        target_layers=features,
        mask_token_id=parent.eos_id,  # any row will do that the parent has trained
        answer_tokens=min(128 if on_cpu else 1024, seq_len // 2),
        answer_batch=96 if on_cpu else 256,
        answer_share=0.27 if on_cpu else 0.4,  # a CPU then takes as long again to read them
        answer_passes=8.0,
        parent=parent,
    )
    return {
        "seq_len": seq_len,
        "batch": math.ceil(rows / ranks) * ranks,
        "model": to_table(_shape(parent, len(features), on_cpu)),
        "drafter": to_table(settings),
    }


def target_layers(layers: int, count: int) -> tuple[int, ...]:
    """Spread evenly from the second layer to the third from last, as DFlash has them."""
    first, last = (1, layers - 3) if layers >= 6 else (0, max(layers - 2, 0))
    return tuple(sorted({round(first + n * (last - first) / (count - 1)) for n in range(count)}))


def _shape(parent: ParentOutline, features: int, on_cpu: bool) -> Shape:
    width = parent.d_model
    head_dim = min(128 if width >= 2048 else 64, width - width % 2)
    heads = min(width // head_dim, _MOST_HEADS)
    most_kv_heads = heads if on_cpu else _MOST_KV_HEADS
    shape = Shape(
        d_model=width,
        n_layers=1,
        n_heads=heads,
        n_kv_heads=max(n for n in range(1, most_kv_heads + 1) if heads % n == 0),
        head_dim=head_dim,
        d_ff=min((1 if on_cpu else 3) * width, _WIDEST_MLP),
        qk_norm=True,
        tie_embeddings=True,
        norm_eps=1e-6,
        rope_base=1e6,
        rope_scale=1.0,
    )
    affordable = (_MOST_PARAMETERS - features * width**2) // shape.block_matrix_parameters()
    layers = min(int(affordable), parent.n_layers // _PARENT_LAYERS_PER_LAYER, _MOST_LAYERS)
    return replace(shape, n_layers=_FEWEST_LAYERS if on_cpu else max(layers, _FEWEST_LAYERS))
