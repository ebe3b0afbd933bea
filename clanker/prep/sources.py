"""Sources of documents: a list of parts, usually files, that are read in a fixed order."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from clanker.data.folder import Split
from clanker.data.messages import Conversation
from clanker.data.stored_options import StoredOptions
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.dataset_folder import find_splits
from clanker.prep.file_scan import FileScan
from clanker.prep.formats import ARCHIVES, TOKEN_FILE_SUFFIX, read_file, suffix_of
from clanker.prep.formats.token_files import read_token_files
from clanker.prep.specs import Listing, is_local, list_files

Document = str | Conversation | np.ndarray  # the last: ids from another trainer's token file

_VALIDATION_FILE = re.compile(r"(.*_)?val(_\d+)?\.bin")


class Source:
    """Local files. Subclasses get their parts elsewhere."""

    spread_sample = True  # whether a look at every part is cheap

    def __init__(self, spec: str, names: Sequence[str], sizes_bytes: Sequence[int]) -> None:
        self.spec, self.names, self.sizes_bytes = spec, names, sizes_bytes
        self.split: str | None = None  # its name, where the source has splits
        self.left_out: dict[str, Sequence[Path]] = {}  # files, by the reason

    def documents(self, part: int, scan: FileScan) -> Iterator[Document]:
        return read_file(Path(self.names[part]), scan)

    def prefetch(self, part: int) -> None:
        """Start to fetch a part that will be read soon."""

    def release(self, part: int) -> None:
        """Free the disk of a part that has been read."""

    def scratch_bytes(self) -> int:
        return 0


class TokenFiles(Source):
    """Another trainer's token files. They are one part, since a document may span two."""

    def __init__(self, spec: str, paths: Sequence[Path], tokenizer: Tokenizer) -> None:
        super().__init__(spec, [spec], [sum(path.stat().st_size for path in paths)])
        self._paths, self._tokenizer = paths, tokenizer

    def documents(self, part: int, scan: FileScan) -> Iterator[Document]:
        return read_token_files(self._paths, self._tokenizer, scan)


def open_local(
    spec: str, split: Split, options: StoredOptions, tokenizer: Tokenizer | None = None
) -> tuple[Source, Source | None]:
    """The source for that split and, for training, the validation split that comes with it."""
    listing = list_files(spec, options.suffix)
    if any(path.suffix == TOKEN_FILE_SUFFIX for path in listing.files):
        source, validation = _open_token_files(spec, listing.files, tokenizer)
    elif options.uses_legacy_rules or not is_local(spec) or Path(spec).is_file():
        source, validation = _of_files(spec, listing.files), None
    else:
        source, validation = _open_dataset(spec, split, listing)
    if split == "val":
        return validation or source, None
    archives = [path for path in listing.ignored if suffix_of(path.name) in ARCHIVES]
    source.left_out["archives, which must be unpacked"] = archives
    source.left_out["files of other kinds"] = sorted(set(listing.ignored) - set(archives))
    return source, validation


def _of_files(spec: str, files: Sequence[Path], split: str | None = None) -> Source:
    source = Source(spec, list(map(str, files)), [path.stat().st_size for path in files])
    source.split = split
    return source


def _open_dataset(spec: str, split: Split, listing: Listing) -> tuple[Source, Source | None]:
    splits = find_splits(listing.root, listing.files)
    validation = _of_files(spec, splits.validation, "validation") if splits.validation else None
    if split == "val" and (validation or splits.test):
        return validation or _of_files(spec, splits.test, "test"), None
    if not splits.train:
        raise UsageError(
            f"{spec} has no training split, only {some_names(listing.files)}. To train on one of "
            "them all the same, name that file as the source."
        )
    source = _of_files(spec, splits.train, "train" if splits.are_named else None)
    source.left_out = {
        "files of the test split": splits.test,
        "files beside the splits": splits.unsplit,
        "files of the dataset's card, metadata and caches": splits.not_text,
    }
    return source, validation


def some_names(files: Sequence[Path]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(path.name for path in files[:3]) + more


def _open_token_files(
    spec: str, files: Sequence[Path], tokenizer: Tokenizer | None
) -> tuple[Source, Source | None]:
    if any(path.suffix != TOKEN_FILE_SUFFIX for path in files):
        raise UsageError(f"{spec} mixes token files with text. Give each its own --source.")
    if tokenizer is None:
        raise UsageError(
            f"{files[0]} holds tokens, not text. Name the tokenizer that made them, "
            "which is usually --tokenizer openai-community/gpt2."
        )
    held = [path for path in files if _VALIDATION_FILE.fullmatch(path.name)]
    rest = [path for path in files if path not in held]
    validation = TokenFiles(spec, held, tokenizer) if held and rest else None
    return TokenFiles(spec, rest or held, tokenizer), validation
