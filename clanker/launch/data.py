"""A launcher's data: found under the data root, fetched from the mirror, rebuilt, or prepared."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clanker.console.log import log
from clanker.data.folder import DataFolder, DataMeta
from clanker.data.options import (
    BUILTIN_SOURCE,
    DEFAULT_SOURCE,
    DRAFT_SCALE,
    DRAFT_SOURCE,
    PrepOptions,
)
from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.launch.rebuilding import Rebuild
from clanker.options import flag_name, given
from clanker.prep import specs
from clanker.recipe.resolve import find_size
from clanker.recipe.schema import Recipe
from clanker.run_control.request import DataEstimate, RunPlan
from clanker.run_folder.lookup import SMOKE_FOLDER
from clanker.run_folder.records import RunRecord
from clanker.system.disk import on_one_disk

_LARGEST_LIKELY_VOCABULARY = 152_000


def overlay(under: PrepOptions, over: PrepOptions) -> PrepOptions:
    """`over` wins. A new source drops the old weights, and a new tokenizer the old vocabulary."""
    values = dict(given(over))
    if "source" in values:
        values.setdefault("weight", None)
    if "tokenizer" in values:
        values = {"vocab_size": None, "tokenizer_kind": None, **values}
    return dataclasses.replace(under, **values)


def new_options(recipe: Recipe, flags: PrepOptions, tokenizer: Path | None = None) -> StoredOptions:
    """How a new run's data is prepared. `tokenizer` is the parent model's."""
    size, options = find_size(recipe.size), overlay(PrepOptions.of(recipe.data), flags)
    if tokenizer is not None and not flags.tokenizer:
        own = PrepOptions(vocab_size=flags.vocab_size, tokenizer=str(tokenizer))
        options = overlay(options, own)
    source = DEFAULT_SOURCE if size.needs_gpu else BUILTIN_SOURCE
    if recipe.drafter is not None:
        scale = options.scale or (None if options.source else DRAFT_SCALE)
        source, options = DRAFT_SOURCE, dataclasses.replace(options, prompts=True, scale=scale)
    elif options.prompts:
        raise UsageError("--prompts leaves no answer to learn, so it is only for --recipe draft.")
    return specs.absolute(options.with_defaults(source, size.vocab_size))


@dataclass
class DataRoot:
    path: Path
    asked: PrepOptions  # the flags, over a recipe file's [data]
    workers: int | None
    _pins: dict[str, str] | None = None  # kept, since they take a read of all local text

    def estimate(self, plan: RunPlan) -> DataEstimate:
        shares_disk = on_one_disk(self.path, plan.history.folder.path)
        if (stored := plan.history.record) is not None:
            meta = stored.data
            self._check_agrees(meta)
            missing = shares_disk and self._find(stored) is None
            new_bytes: float = (
                sum(file.size_bytes for file in meta.files.values()) if missing else 0
            )
            return DataEstimate(meta.vocab_size, meta.train_tokens, new_bytes)
        from clanker.prep.prepare import estimate_bytes

        path, options = self._new_folder(plan)
        with suppress(UsageError):  # it is not prepared yet
            meta = DataFolder.open(path).meta
            return DataEstimate(meta.vocab_size, meta.train_tokens)
        vocab_size = options.vocab_size or _LARGEST_LIKELY_VOCABULARY
        new_bytes = estimate_bytes(options) if shares_disk else 0
        return DataEstimate(vocab_size, options.max_tokens, new_bytes)

    def get(self, plan: RunPlan, deadline: float) -> DataFolder:
        if (stored := plan.history.record) is not None:
            rebuild = Rebuild(
                self.path, plan.history, stored.data, self.asked, self.workers, deadline
            )
            return rebuild.verified_data(self._find(stored))
        from clanker.prep.prepare import PrepJob, prepare
        from clanker.prep.summary import describe, warn_if_short

        path, options = self._new_folder(plan)
        folder = prepare(path, PrepJob(options, self.workers, deadline, self._pins or {}))
        log.info("%s", describe(folder))
        if plan.history.folder.path.parent.name != SMOKE_FOLDER:  # whose --scale is not the user's
            warn_if_short(folder, self.asked.scale)
        return folder

    def _new_folder(self, plan: RunPlan) -> tuple[Path, StoredOptions]:
        """Where a new run's data belongs, and how it is prepared."""
        tokenizer = plan.source.tokenizer_file if plan.source else None
        options = new_options(plan.recipe, self.asked, tokenizer)
        if self._pins is None:
            specs.check(options)
            self._pins = specs.local_pins(options)
        return self.path / specs.data_key(options, self._pins), options

    def _check_agrees(self, meta: DataMeta) -> None:
        for name, asked in changed_options(meta, self.asked).items():
            kept = getattr(PrepOptions.of(meta.options), name)
            raise UsageError(
                f"{flag_name(name)} is {shown(asked)}, but this run's data has {shown(kept)}, and "
                "a run's data cannot change. Leave the option out, or start another run."
            )

    def _find(self, run: RunRecord) -> DataFolder | None:
        meta, last_seen = run.data, Path(run.data_dir)
        for path in (last_seen, self.path / meta.key, *sorted(self.path.glob("*/"))):
            try:
                folder = DataFolder.open(path)
            except UsageError:
                continue
            if folder.meta.fingerprint == meta.fingerprint:
                return folder
        return None


def changed_options(meta: DataMeta, options: PrepOptions) -> dict[str, Any]:
    """The given options that this data was not prepared with.

    Local files may have moved or been renamed, so their paths are not compared.
    """
    kept = vars(PrepOptions.of(meta.options))
    return {
        name: asked
        for name, asked in given(PrepOptions.of(specs.absolute(options).stored()))
        if asked != kept[name] and not _may_have_moved(name, asked, kept[name], meta)
    }


def _may_have_moved(name: str, asked: Any, kept: Any, meta: DataMeta) -> bool:
    if name == "tokenizer":
        pin = specs.local_pins(StoredOptions(tokenizer=asked)).get(asked)
        return pin is not None and pin == meta.pins.get(kept)
    if name not in ("source", "val_source") or kept is None:
        return False
    now, then = (asked, kept) if name == "source" else ((asked,), (kept,))
    return len(now) == len(then) and all(
        new == old or (specs.is_local(new) and specs.is_local(old))
        for new, old in zip(now, then, strict=True)
    )


def shown(value: object) -> str:
    if value is None:
        return "none"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
