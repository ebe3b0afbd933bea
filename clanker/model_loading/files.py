"""What MODEL names: a run, a checkpoint, an export, a pretrained model, or a Hub id of those."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from clanker.console.log import log
from clanker.data.chat_format import CHAT_SOURCE_FILES
from clanker.data.folder import TOKENIZER_FILE
from clanker.errors import DamagedError, UsageError
from clanker.hub_client.downloads import download_model
from clanker.model_loading.generation_config import GENERATION_FILE, read_generation
from clanker.model_loading.hf_config import CONFIG_FILE, read_config
from clanker.model_loading.outline import outline_of_config, read_any_config
from clanker.model_loading.provenance import Provenance, provenance_of
from clanker.recipe.files import read_recipe
from clanker.recipe.schema import ParentOutline, Recipe, Shape, Stage
from clanker.run_folder.checkpoint import MANIFEST_FILE, RECIPE_FILE, WEIGHTS_PREFIX, Checkpoint
from clanker.run_folder.lookup import find_path, is_hub_id, similar_runs
from clanker.run_folder.records import Parent
from clanker.run_folder.run import RunFolder
from clanker.serialization.hashes import sha256_of_file, sha256_of_table
from clanker.serialization.tables import Table

if TYPE_CHECKING:
    from clanker.data.tokenizer import Tokenizer

INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILES = "adapter-*.safetensors"
CARD_FILE = "README.md"
_HUB_FILES = [
    *(CONFIG_FILE, GENERATION_FILE, CARD_FILE, TOKENIZER_FILE, *CHAT_SOURCE_FILES),
    *(INDEX_FILE, "model.safetensors", "model-*.safetensors", "model.safetensors-*", ADAPTER_FILES),
]
_PARENT_ADVICE = (
    "Say where its parent is with --parent PLACE. A run remembers the place if it is resumed once "
    "with --init-from PLACE."
)
_MOST_ADDED = 2  # end-of-text and the mask
_LICENSE = re.compile(r"\A---\s*\n(?:(?!---).*\n)*?license: *['\"]?([\w.-]+)")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    weight_files: tuple[Path, ...]  # none, for an adapter that is stored without its parent
    shape: Shape
    stage: Stage  # the last that it was trained in
    context: int  # the longest distance that it saw in training
    provenance: Provenance | None = None  # None for a model from elsewhere
    data_dir: Path | None = None
    adapter_files: tuple[Path, ...] = ()
    revision: str | None = None  # of a model from the Hub
    any_architecture: bool = False  # if so, `shape` may be only the nearest of ours
    parent_place: str | None = None  # where the user says that an adapter's parent is

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / TOKENIZER_FILE

    @property
    def recipe(self) -> Recipe | None:
        return self.provenance.recipe if self.provenance else None

    @property
    def is_drafter(self) -> bool:
        return self.recipe is not None and self.recipe.drafter is not None

    @property
    def planned_context(self) -> int:
        """The context that its stages were meant for, whatever its documents' lengths."""
        if (made := self.provenance) is None:
            return self.context
        planned = made.recipe.trained_context(made.progress)
        return max(planned, self.context) if self.is_fine_tune else planned

    @property
    def is_fine_tune(self) -> bool:
        """Whether it has a parent, and still reads as far as that did."""
        return bool(self.provenance and self.provenance.parent and self.stage.kind.has_causal_mode)

    @property
    def has_lora(self) -> bool:
        """Whether its weights are its parent's plus an update. An export has their sum."""
        return bool(self.recipe and self.recipe.lora_rank and not self.weight_files)

    @property
    def knows_mask(self) -> bool:
        """Whether its embedding table has a trained row for the mask token."""
        return self.stage.kind.denoises and not (self.recipe and self.recipe.trains_noisy_only)

    @property
    def window(self) -> int:
        """The most tokens that it is shown at once. Cutting a prompt would do more harm."""
        return max(self.context, self.planned_context)

    @property
    def is_interim(self) -> bool:
        """Whether its run is still to move on to the objective that it is meant for."""
        return self.recipe is not None and self.recipe.is_interim(self.stage.objective)

    def start_id(self) -> int | None:
        """The token before its prompts. A run that was begun without it goes on without it."""
        return self.provenance.start_id if self.provenance else self.load_tokenizer().start_id

    def generation(self) -> Table:
        """Its stop ids and sampling settings. A run has its parent's."""
        if self.provenance and not (self.folder / GENERATION_FILE).exists():
            return (self.provenance.parent and self.provenance.parent.generation) or {}
        return read_generation(self.folder)

    def with_parent_at(self, place: str | None) -> "ModelFiles":
        if place is None:
            return self
        if self.weight_files or self.provenance is None:
            raise UsageError(f"{self.name} has all its weights, so it takes no --parent.")
        return replace(self, parent_place=place)

    def base(self) -> "ModelFiles":
        """The model that has all the weights but an adapter's. It may have them as a LoRA."""
        return self if self.weight_files or self.has_lora else self.parent().base()

    def parent(self) -> "ModelFiles":
        """Of a model that is stored without its parent's weights."""
        assert self.provenance and self.provenance.init_from and self.provenance.parent
        place = self.parent_place or self.provenance.init_from
        return open_parent(place, self.provenance.parent, _PARENT_ADVICE)

    def base_sha256(self) -> str:
        base = self.base()
        digests = [sha256_of_file(path) for path in base.weight_files or base.adapter_files]
        if base.has_lora and base.provenance and base.provenance.parent:
            digests.append(base.provenance.parent.sha256)
        return sha256_of_table({"files": digests})

    @property
    def outline(self) -> ParentOutline:
        """Of a drafter's parent, whatever its architecture."""
        if self.has_lora or not (self.folder / CONFIG_FILE).exists():
            base = self.base()
            eos_id = base.load_tokenizer().eot_id
            return ParentOutline.of(self.shape, base.vocabulary_rows(), eos_id=eos_id)
        tensors = [shape for path in self.weight_files for shape in tensor_shapes(path).values()]
        return outline_of_config(self.folder / CONFIG_FILE, self.shape, tensors)

    def as_parent(self) -> Parent:
        license = (
            self.provenance.parent.license if self.provenance and self.provenance.parent else None
        )
        if (card := self.folder / CARD_FILE).is_file():
            found = _LICENSE.match(card.read_text("utf-8", "replace"))
            license = found[1] if found else license
        generation = self.generation() or None
        return Parent(
            self.context,
            self.base_sha256(),
            self.revision,
            license,
            generation,
            any_architecture=self.any_architecture or None,
            run_id=self.provenance.run_id if self.provenance else None,
        )

    def load_tokenizer(self) -> "Tokenizer":
        """Refuses a tokenizer that is not the one that the weights were trained with."""
        from clanker.prep.vocabulary import adopt_tokenizer

        tokenizer = adopt_tokenizer(str(self.tokenizer_file))
        digest = self.provenance and self.provenance.vocabulary_sha256
        if digest:
            is_own = digest == vocabulary_sha256(tokenizer)
        elif self.provenance and self.weight_files:
            is_own = self.vocabulary_rows() == tokenizer.vocab_size
        else:  # a parent's table may be padded, and lacks the tokens that we add
            is_own = (
                not self.weight_files
                or self.vocabulary_rows() >= tokenizer.vocab_size - _MOST_ADDED
            )
        if not is_own:
            raise DamagedError(
                f"{self.tokenizer_file} is not the tokenizer that {self.name} was trained with. "
                "Put the model's own back."
            )
        return tokenizer

    def vocabulary_rows(self) -> int:
        if self.any_architecture and self.provenance is None:  # its tensors may have any names
            return self.outline.vocab_size
        if self.has_lora:
            return self.load_tokenizer().vocab_size
        for path in self.weight_files:
            if shape := tensor_shapes(path).get("model.embed_tokens.weight"):
                return shape[0]
        raise DamagedError(f"{self.name} lacks model.embed_tokens.weight.")

    def shares_tokenizer(self, path: Path, *, plus_chat_markers: bool = False) -> bool:
        """Whether the tokenizer at `path` is its own, or its own with the markers of chat added."""
        from clanker.prep.vocabulary import adopt_tokenizer, with_chat_markers

        ours, theirs = (adopt_tokenizer(str(file)) for file in (self.tokenizer_file, path))
        ours = with_chat_markers(ours) if plus_chat_markers else ours
        same_file = ours.definition == theirs.definition
        return same_file or vocabulary_sha256(ours) == vocabulary_sha256(theirs)

    def warn_if_interim(self) -> None:
        if self.is_interim:
            log.warning(
                "%s is not a diffusion model yet: its run is in the %s stage.",
                *(self.name, self.stage.objective),
            )


def vocabulary_sha256(tokenizer: "Tokenizer") -> str:
    """Of what decides the ids, however the file is laid out."""
    table = json.loads(tokenizer.definition)
    merges = table["model"].get("merges") or []
    return sha256_of_table(
        {
            "vocab": table["model"]["vocab"],
            "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
            "added": {token["content"]: token["id"] for token in table["added_tokens"]},
        }
    )


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    """From a safetensors file's header, with no library: a laptop may have only Modal."""
    try:
        with path.open("rb") as file:
            size_bytes = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            header = json.loads(file.read(size_bytes))
    except ValueError:
        raise DamagedError(f"{path} is damaged: it is not a safetensors file.") from None
    return {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}


def pin_model_name(name: str) -> str:
    """The same model, from whichever folder it is asked for."""
    return name if is_hub_id(name) else str(find_path(name).absolute())


def open_parent(name: str, parent: Parent, advice: str) -> ModelFiles:
    """The very weights that a run started from, whatever they are called."""
    try:
        model = _open_revision_or_newest(name, parent.revision, bool(parent.any_architecture))
    except UsageError as error:
        raise UsageError(f"The parent of this model cannot be opened. {error} {advice}") from None
    if model.base_sha256() != parent.sha256:
        raise UsageError(
            f"{name} is another model than the parent, or no longer has the weights that this "
            f"model began from. {advice}"
        )
    return model


def _open_revision_or_newest(name: str, revision: str | None, any_architecture: bool) -> ModelFiles:
    """A squash of a repo's history takes the revision away, and leaves the newest files."""
    if revision is not None:
        with suppress(UsageError):
            return open_model(name, revision, any_architecture)
    return open_model(name, None, any_architecture)


def open_model(
    name: str, revision: str | None = None, any_architecture: bool = False
) -> ModelFiles:
    """With `any_architecture`, a model from elsewhere is for `transformers` to run, not for us."""
    path = find_path(name)
    if is_hub_id(name):
        folder = Path(download_model(name, _HUB_FILES, revision))
        if not (folder / CONFIG_FILE).exists():
            raise UsageError(
                f"{name} has no published weights. If it is a mirror, `clanker pull {name}` gets "
                "its checkpoint."
            )
        return replace(_from_export(folder, name, any_architecture), revision=folder.name)
    if not path.is_dir():
        raise UsageError(
            f"There is no model folder {name}. Give a run, a checkpoint or an export."
            f"{similar_runs(name)}"
        )
    if (path / MANIFEST_FILE).exists():
        checkpoint = Checkpoint.open(path)
        checkpoint.verify(weights_only=True)
        return from_checkpoint(checkpoint)
    if (path / CONFIG_FILE).exists():
        return _from_export(path, name, any_architecture)
    run = RunFolder(path)
    if (newest := run.newest_good(weights_only=True)) is None:
        cause = "no checkpoint that is whole" if run.record() else "no run, checkpoint or export"
        raise UsageError(" ".join([f"{name} holds {cause}.", *run.damaged_manifests()]))
    return from_checkpoint(newest)


def open_without_weights(name: str, any_architecture: bool = False) -> ModelFiles:
    """For its shape and its tokenizer. From the Hub, only those two small files are downloaded."""
    if not is_hub_id(name):
        return open_model(name, None, any_architecture)
    folder = Path(download_model(name, [CONFIG_FILE, TOKENIZER_FILE]))
    for path in (folder / CONFIG_FILE, folder / TOKENIZER_FILE):
        if not path.exists():
            raise UsageError(f"{name} has no {path.name}.")
    return ModelFiles(
        name,
        folder,
        (),
        *_read_config(folder, name, any_architecture),
        any_architecture=any_architecture,
    )


def from_checkpoint(checkpoint: Checkpoint) -> ModelFiles:
    record, recipe = checkpoint.record, read_recipe(checkpoint.path / RECIPE_FILE)
    provenance, current = provenance_of(checkpoint, recipe)
    stage = recipe.stage_before(record.progress)
    if stage.objective != record.objective:  # one step crossed the whole of a short stage
        stage = next(each for each in recipe.stages if each.objective == record.objective)
    longest = record.run.data.summary["document_tokens"]["longest"]
    context = recipe.context_seen(record.progress, longest)
    if current.parent and stage.kind.has_causal_mode:  # it still reads as far as its parent did
        inherited = current.parent.context
        context = inherited if recipe.freezes_parent else max(context, inherited)
    saved = tuple(checkpoint.tensor_files(WEIGHTS_PREFIX))
    return ModelFiles(
        name=str(checkpoint.path),
        folder=checkpoint.path,
        weight_files=() if recipe.stores_parent_elsewhere else saved,
        shape=recipe.model,
        stage=stage,
        context=context,
        provenance=provenance,
        data_dir=Path(current.data_dir),
        adapter_files=saved if recipe.stores_parent_elsewhere else (),
    )


def _read_config(
    folder: Path, name: str, any_architecture: bool
) -> tuple[Shape, Stage, int, Provenance | None]:
    path = folder / CONFIG_FILE
    if not any_architecture or b'"clanker":' in path.read_bytes():
        return read_config(path, name)
    shape, context = read_any_config(path, name)
    return shape, Stage(1.0, "causal"), context, None


def _from_export(folder: Path, name: str, any_architecture: bool) -> ModelFiles:
    shape, stage, context, provenance = _read_config(folder, name, any_architecture)
    weights = sorted(folder.glob("model*.safetensors"))
    if (folder / INDEX_FILE).exists():
        try:
            listed = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
        except (ValueError, KeyError):
            raise DamagedError(f"{folder / INDEX_FILE} is damaged.") from None
        weights = sorted({folder / Path(file).name for file in listed})
    adapter = sorted(folder.glob(ADAPTER_FILES))
    needed = weights or [folder / "model.safetensors"]
    if provenance is not None and provenance.recipe.drafter:  # its own weights are not a model's
        weights, adapter = [], weights
    recipe = provenance and provenance.recipe
    if recipe and (recipe.adapter_rank or (recipe.lora_rank and adapter and not weights)):
        needed = [*weights, *(adapter or [folder / ADAPTER_FILES])]
    for path in [*needed, folder / TOKENIZER_FILE]:
        if not path.exists():
            raise DamagedError(f"{name} has no {path.name}.")
    return ModelFiles(
        name,
        folder,
        tuple(weights),
        shape,
        stage,
        context,
        provenance,
        adapter_files=tuple(adapter),
        any_architecture=any_architecture,
    )
