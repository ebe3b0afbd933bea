"""The laptop's files that a request names, and their places on the data volume.

A place follows from the content, so the same text is the same source wherever it was sent from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from clanker.data.chat_format import CHAT_SOURCE_FILES
from clanker.data.options import PrepOptions
from clanker.errors import UsageError
from clanker.launch.checks import asked_data
from clanker.launch.options import LaunchOptions
from clanker.model_loading.files import ModelFiles, open_model
from clanker.model_loading.published_drafter import PublishedDrafter, open_drafter
from clanker.prep import specs
from clanker.recipe.builtin import NAMES
from clanker.recipe.resolve import asks_for_drafter
from clanker.run_folder.lookup import find_path, is_hub_id
from clanker.run_folder.run import check_run_name

_Opener = Callable[[str], ModelFiles | PublishedDrafter]


@dataclass
class Uploads:
    root: PurePosixPath  # where the containers see the volumes
    hashing: bool = True  # False to check only that the files are there
    files: dict[str, Path] = field(default_factory=dict)  # by their paths in the data volume

    def rewrite(self, options: LaunchOptions) -> LaunchOptions:
        """The options as a container must be given them."""
        recipe, data = options.train.recipe, asked_data(options)
        opener = partial(open_model, any_architecture=asks_for_drafter(recipe))
        if recipe.recipe not in (None, *NAMES):
            recipe = replace(recipe, recipe=self.source(str(recipe.recipe)))
        if recipe.init_from and recipe.parent:
            start, parent = (
                self.model(recipe.init_from, open_drafter),
                self.model(recipe.parent, opener),
            )
            recipe = replace(recipe, init_from=start, parent=parent)
        elif recipe.init_from:
            recipe = replace(recipe, init_from=self.model(recipe.init_from, opener))
        tokenizer, suffixes = specs.tokenizer_path(data.tokenizer), data.stored().suffix
        data = replace(
            data,
            source=data.source and tuple(self.source(spec, suffixes) for spec in data.source),
            val_source=data.val_source and self.source(data.val_source, suffixes),
            tokenizer=self.tokenizer(tokenizer) if tokenizer else data.tokenizer,
        )
        return replace(options, train=replace(options.train, recipe=recipe), prep=data)

    def source(self, spec: str, suffixes: tuple[str, ...] | None = None) -> str:
        if not specs.is_local(spec) or PurePosixPath(spec).is_relative_to(self.root):
            return spec
        spec = str(specs.absolute(PrepOptions(val_source=spec)).val_source)
        folder = self._add(specs.list_files(spec, suffixes))
        if Path(spec).is_file():
            return str(folder / Path(spec).name)
        return str(folder if Path(spec).is_dir() else folder / "**" / "*")

    def folder(self, path: Path) -> Path:
        """All of its files, of whatever kind."""
        if not path.is_dir():
            raise UsageError(f"There is no folder {path}.")
        files = tuple(sorted(filter(Path.is_file, path.rglob("*"))))
        return Path(self._add(specs.Listing(path, files)))

    def tokenizer(self, path: Path) -> str:
        """Its chat template goes with it."""
        beside = [path.with_name(name) for name in CHAT_SOURCE_FILES]
        files = (*specs.list_files(str(path)).files, *filter(Path.is_file, beside))
        return str(self._add(specs.Listing(path.parent, files)) / path.name)

    def model(self, name: str, opener: _Opener = open_model) -> str:
        """A folder here, a Hub id, or else a run on the volume, perhaps with a checkpoint of it."""
        if not find_path(name).exists():
            if is_hub_id(name) and not name.partition("/")[2].startswith(
                ("step-", "best-", "finished-")
            ):
                return name
            parts = map(check_run_name, name.removeprefix("checkpoints/").split("/"))
            return str(self.root.joinpath("checkpoints", *parts))
        model = opener(name)
        small = [
            path for path in model.folder.iterdir() if path.suffix in (".json", ".toml", ".jinja")
        ]
        files = (*sorted(small), *model.weight_files, *getattr(model, "adapter_files", ()))
        return str(self._add(specs.Listing(model.folder, files)))

    def _add(self, listing: specs.Listing) -> PurePosixPath:
        folder = PurePosixPath("uploads", listing.digest()[:24] if self.hashing else "")
        for path in listing.files:
            self.files[str(folder / path.relative_to(listing.root).as_posix())] = path
        return self.root / "data" / folder
