"""Where a recipe's values come from: flags, the stored run, a recipe file, the size table.

A stored run never changes. A flag or a file that disagrees with it is refused, with both values.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from clanker.data.options import PrepOptions
from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.options import flag_name, given
from clanker.recipe.builtin import (
    LOW_RANK_SEQ_LEN,
    NAMES,
    Start,
    builtin,
    with_context_extension,
    with_lora,
)
from clanker.recipe.drafter import PublishedTable, drafter_defaults
from clanker.recipe.files import read_table
from clanker.recipe.options import RecipeOptions
from clanker.recipe.overrides import as_table, parse_overrides, with_stage_overrides
from clanker.recipe.schema import ParentOutline, Recipe, Shape, Stage
from clanker.recipe.validate import validate
from clanker.serialization.tables import Table, flattened, from_table, to_table
from clanker.sizes import DEFAULT_SIZE, Size, get_size

_ADAPTER_STEP_DIVISOR = 8  # an adapter learns more from many small steps
_SHAPE_FIELDS = [field.name for field in dataclasses.fields(Shape)]
_SHAPE_DEFAULTS = {"qk_norm": True, "tie_embeddings": False, "norm_eps": 1e-6, "rope_base": 1e4}


def find_size(name: object) -> Size:
    try:
        return get_size(str(name))
    except ValueError as error:
        raise UsageError(str(error)) from None


def chosen_size(options: RecipeOptions) -> str:
    """The size that the user named, by flag or in a recipe file, or the default."""
    name = _asked_table(options).get("size", DEFAULT_SIZE)
    find_size(name)
    return name


def asks_for_drafter(options: RecipeOptions) -> bool:
    return _asked_table(options).get("base") == "draft"


def asked_fields(options: RecipeOptions) -> set[str]:
    """The top-level fields of the recipe that the user gave, in whatever way."""
    return set(_asked_table(options))


def file_data(options: RecipeOptions) -> PrepOptions:
    """What a recipe file and --set say of the data."""
    table = _asked_table(options).get("data", {})
    return PrepOptions.of(from_table(StoredOptions, table, f"{_where(options)}: data"))


class Source(Protocol):
    """The model that --init-from names."""

    @property
    def shape(self) -> Shape: ...
    @property
    def recipe(self) -> Recipe | None: ...
    @property
    def stage(self) -> Stage: ...
    @property
    def planned_context(self) -> int: ...
    @property
    def is_fine_tune(self) -> bool: ...
    @property
    def outline(self) -> ParentOutline: ...


def new_recipe(
    options: RecipeOptions,
    *,
    ranks: int = 1,
    source: Source | None = None,
    published: PublishedTable | None = None,
) -> Recipe:
    """`published` describes the drafter that it goes on from."""
    if options.parent and not (options.init_from and asks_for_drafter(options)):
        raise UsageError("--parent needs --recipe draft, and a drafter as --init-from.")
    recipe = _before_stage_overrides(options, ranks, source, published)
    if published is not None and "stages" not in _asked_table(options):
        stages = (dataclasses.replace(recipe.stages[0], block_len=published.block_len),)
        recipe = dataclasses.replace(recipe, stages=stages)
    recipe = with_stage_overrides(recipe, parse_overrides(options.set))
    validate(recipe)
    return recipe


def _before_stage_overrides(
    options: RecipeOptions, ranks: int, source: Source | None, published: PublishedTable | None
) -> Recipe:
    asked = _asked_table(options)
    start: Start = "scratch"
    if asked.get("base") == "draft":
        if published is not None and source is not None:
            published.check(source.outline, asked)
            asked = _merge(published.fields, asked)
        asked = _drafting(asked, source, ranks)
    elif "drafter" in asked:
        raise UsageError("--answer-tokens and the table [drafter] need --recipe draft.")
    elif source is not None:
        _refuse_drafter(source)
        asked, start = _inheriting(asked, source), "own" if source.recipe else "pretrained"
    recipe = from_table(Recipe, _merge(_defaults(asked, ranks, start), asked), _where(options))
    if recipe.lora_rank and source is None:
        raise UsageError(
            "--lora-rank trains an update of a frozen parent. Name the parent with --init-from, "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    validate(
        with_stage_overrides(recipe, parse_overrides(options.set)) if recipe.low_rank else recipe
    )
    if recipe.adapter_rank:
        _check_parent(source)
    if "stages" in asked or recipe.base == "plain" or recipe.freezes_parent:
        return recipe
    stages = with_context_extension(recipe.stages, recipe.seq_len, recipe.model.rope_scale)
    if source is not None and source.planned_context >= recipe.seq_len * recipe.model.rope_scale:
        stages = tuple(dataclasses.replace(stage, sharpen=1.0) for stage in stages)  # it is already
    if "batch" not in asked:
        stages = tuple(_rounded_to_ranks(recipe, stage, ranks) for stage in stages)
    return dataclasses.replace(recipe, stages=stages)


def _inheriting(asked: Table, source: Source) -> Table:
    for path, ours, theirs in _differences(asked.get("model", {}), to_table(source.shape)):
        raise UsageError(
            f"{path} is {ours} here, but {theirs} in the model that --init-from names. "
            "The shape and RoPE come from that model: leave the option out."
        )
    size = asked.get("size", source.recipe.size if source.recipe else "base")
    seq_len = source.recipe.seq_len if source.recipe else find_size(size).seq_len
    if source.is_fine_tune:  # whose rows may have shrunk to suit its own data
        seq_len = max(seq_len, find_size(size).seq_len)
    if _is_low_rank(asked):
        seq_len = min(seq_len, LOW_RANK_SEQ_LEN)
    inherited = {"base": "adapt", "size": size, "seq_len": min(seq_len, source.planned_context)}
    return _merge({**inherited, "model": to_table(source.shape)}, asked)


def _is_low_rank(asked: Table) -> bool:
    return asked.get("base") == "convert" or "lora_rank" in asked


def _drafting(asked: Table, source: Source | None, ranks: int) -> Table:
    if source is None:
        raise UsageError(
            "A drafter is trained for one model, its parent. Name that with --init-from, such as "
            "HuggingFaceTB/SmolLM2-1.7B-Instruct."
        )
    _refuse_drafter(source)
    if not source.stage.kind.has_causal_mode:
        raise UsageError(
            "A drafter needs a parent that predicts the next token, and this one is bidirectional."
        )
    if "parent" in asked.get("drafter", {}):
        asked = _merge(asked, {"drafter": {"parent": to_table(source.outline)}})
    size = asked.get("size", "base")
    seq_len = asked.get("seq_len") if type(asked.get("seq_len")) is int else None
    on_cpu = not find_size(size).needs_gpu
    defaults = drafter_defaults(source.outline, source.planned_context, seq_len, ranks, on_cpu)
    return _merge({"size": size, **defaults}, asked)


def _refuse_drafter(source: Source) -> None:
    if source.recipe and source.recipe.drafter:
        raise UsageError(
            "This is a drafter, and no language model. To train it on with --recipe draft, name "
            "with --parent the model that it is to serve."
        )


def _check_parent(source: Source | None) -> None:
    if source is None:
        raise UsageError(
            "This recipe trains an adapter on a frozen parent. Name the parent with --init-from, "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct, or use --recipe blocks from scratch."
        )
    if not source.stage.kind.has_causal_mode:
        raise UsageError(
            "An adapter needs a parent that predicts the next token, and this one is "
            "bidirectional. Use --recipe adapt or blocks, which train all its weights."
        )
    if source.recipe and source.recipe.adapter_rank:
        raise UsageError(
            "This model has an adapter already. Raise its run's budget to train it further, or "
            "give --init-from the model that it was converted from."
        )


def _rounded_to_ranks(recipe: Recipe, stage: Stage, ranks: int) -> Stage:
    """Joined rows are fewer, and a default batch must still keep every rank busy."""
    rows = recipe.step_shape(stage).rows
    if stage.row_len in (None, recipe.seq_len) or rows % ranks == 0:
        return stage
    return dataclasses.replace(stage, batch=math.ceil(rows / ranks) * ranks)


def check_agrees(stored: Recipe, options: RecipeOptions) -> None:
    """Refuse options that ask for something other than what the run has."""
    for request, kept in disagreements(stored, options):
        raise UsageError(
            f"{request}, but this run has {kept}, and a run's recipe cannot change. "
            "Leave the option out to go on, or start another run."
        )


def disagreements(stored: Recipe, options: RecipeOptions) -> Iterator[tuple[str, object]]:
    """What the options ask for, in the user's own terms, and the run's value."""
    have, flags = to_table(stored), _flag_table(options)
    have["optimizer"].setdefault("lr_scale", 1.0)
    for path, asked, kept in _differences(flags, have):
        yield f"{flag_name(path.split('.')[-1])} is {asked}", kept
    overrides = [each for each in parse_overrides(options.set) if each.table != "data"]
    for path, asked, kept in _differences(as_table(overrides), have):
        yield f"--set has {path} = {asked}", kept
    kept_stages = flattened(to_table(stored))
    for path, asked in flattened(to_table(with_stage_overrides(stored, overrides))).items():
        if asked != kept_stages.get(path):
            yield f"--set has {path} = {asked}", kept_stages.get(path)
    for path, asked, kept in _differences(to_table(with_options(stored, options)), have):
        yield f"--recipe {options.recipe} has {path} = {asked}", kept


def with_options(stored: Recipe, options: RecipeOptions) -> Recipe:
    """The stored recipe, with whatever the options give in place of its own values."""
    asked = _asked_table(options)
    asked.pop("data", None)  # data is compared by its fingerprint
    recipe = from_table(Recipe, _merge(to_table(stored), asked), _where(options))
    return with_stage_overrides(recipe, parse_overrides(options.set))


def _where(options: RecipeOptions) -> str:
    return f"The recipe {options.recipe or 'default'}"


def _asked_table(options: RecipeOptions) -> Table:
    flags, overrides = _flag_table(options), as_table(parse_overrides(options.set))
    from_flags = flattened(flags)
    for path, value in flattened(overrides).items():
        if from_flags.get(path, value) != value:
            flag = flag_name(path.split(".")[-1])
            raise UsageError(f"{flag} and --set {path} disagree. Give only one.")
    return _merge(_merge(_file_table(options), overrides), flags)


def _file_table(options: RecipeOptions) -> Table:
    if options.recipe is None:
        return {}
    if options.recipe in NAMES:
        return {"base": options.recipe}
    path = Path(options.recipe).expanduser()
    if not path.exists():
        raise UsageError(f"--recipe {path} is not a file, nor one of {', '.join(NAMES)}.")
    table = read_table(path)
    for key in table.keys() & _SHAPE_FIELDS:
        raise UsageError(f"{_where(options)} has {key} at the top. Put it under [model].")
    return table


def _flag_table(options: RecipeOptions) -> Table:
    not_fields = ("recipe", "init_from", "parent", "set")
    values = {name: value for name, value in given(options) if name not in not_fields}
    if "size" in values:
        find_size(values["size"])
    tables = {"model": _SHAPE_FIELDS, "optimizer": ["lr_scale"], "drafter": ["answer_tokens"]}
    for table, names in tables.items():
        if fields := {name: values.pop(name) for name in names if name in values}:
            values[table] = fields
    return values


def _defaults(asked: Table, ranks: int, start: Start) -> Table:
    """The complete table that `asked` overrides. Some defaults follow from what was asked."""
    size_name, base = asked.get("size", DEFAULT_SIZE), asked.get("base", "default")
    size = find_size(size_name)
    model = asked["model"] if isinstance(asked.get("model"), dict) else {}
    d_model, n_heads = _count(model, "d_model", size), _count(model, "n_heads", size)
    if d_model % n_heads and "head_dim" not in model:
        raise UsageError(f"n_heads ({n_heads}) must divide d_model ({d_model}).")
    tokens = size.batch * size.seq_len / (_ADAPTER_STEP_DIVISOR if _is_low_rank(asked) else 1)
    rows = max(1, round(tokens / _count(asked, "seq_len", size)))
    shape = {name: getattr(size, name) for name in _SHAPE_FIELDS if hasattr(size, name)}
    method = builtin(base, size_name, d_model, start)
    if "lora_rank" in asked:
        method = with_lora(method, _count(asked, "lora_rank", size))
    return {
        "size": size_name,
        "base": base,
        "seed": 0,
        "learns_edges": True,
        "narrow_residual": True,
        "seq_len": size.seq_len,
        "batch": math.ceil(rows / ranks) * ranks,
        "model": {
            **_SHAPE_DEFAULTS,
            **shape,
            "n_kv_heads": n_heads,
            "head_dim": d_model // n_heads,
        },
        "data": {},
        **to_table(method),
    }


def _count(table: Table, name: str, size: Size) -> int:
    value = table[name] if name in table else getattr(size, name)
    if type(value) is not int or value < 1:
        raise UsageError(f"In the recipe, {name} must be a whole number above 0, not {value!r}.")
    return value


def _merge(under: Table, over: Table) -> Table:
    """Tables merge key by key. Anything else, the list of stages included, is replaced whole."""
    merged = dict(under)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = _merge(under[key], value) if both_tables else value
    return merged


def _differences(asked: Any, have: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(asked, dict) and isinstance(have, dict):
        for key, value in asked.items():
            yield from _differences(value, have.get(key), f"{path}.{key}".lstrip("."))
    elif asked != have:
        yield path, asked, have
