"""A downloaded dataset's folder: its splits, and the files in it that are not text.

Files and folders name their split, as in `train.jsonl`, `test/part1.txt`, `wiki.valid.txt` or
`data/train-00000-of-00002.parquet`. A book called `night-train.txt` is no split.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clanker.prep.formats import KNOWN_SUFFIXES, RECORD_SUFFIXES, suffix_of

_SPLIT_OF = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
    | dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
)
_WORDS = "|".join(_SPLIT_OF)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])")
_ONLY_A_SPLIT = re.compile(rf"({_WORDS})([-_.]?\d[^.]*)?\..*|.*-\d{{5}}-of-\d{{5}}.*")
_METADATA = re.compile(
    r"dataset_infos?\.json|dataset_dict\.json|(dataset-)?metadata\.json|croissant\.json"
    r"|cache-[0-9a-f]{8,}.*\.arrow"
)
_CARD = re.compile(r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst))?")
_CARD_HEADER = re.compile(rb"(?s)\W*---\s.*?\b(license|dataset_info|configs|task_categories):")
_PAGES = (".md", ".markdown", ".rst")  # a manual may well have a train.md and a test.md


@dataclass
class Splits:
    train: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    unsplit: list[Path] = field(default_factory=list)  # beside the splits, and in none
    not_text: list[Path] = field(default_factory=list)  # the card, metadata and `map` caches
    are_named: bool = False


def find_splits(root: Path, files: Sequence[Path]) -> Splits:
    """Where no file names a split, all of them are training text."""
    if 2 * sum(suffix_of(path.name) in KNOWN_SUFFIXES for path in files) < len(files):
        return Splits(list(files))  # source code, whose tests are text like the rest
    data = [path for path in files if not _METADATA.fullmatch(path.name.lower())]
    named = _named_splits(root, data)
    has_records = any(suffix_of(path.name) in RECORD_SUFFIXES for path in files)
    if named or has_records or _is_card(root / "README.md"):
        data = [path for path in data if not _CARD.fullmatch(path.name.lower())]
    splits = Splits(not_text=sorted(set(files) - set(data)), are_named=bool(named))
    homes = {home for split, home in named.values() if split == "train"}
    for path in data:
        split = named[path][0] if path in named else "unsplit" if path.parent in homes else "train"
        getattr(splits, split).append(path)
    return splits


def _named_splits(root: Path, files: Sequence[Path]) -> dict[Path, tuple[str, Path]]:
    """For each file in a split: the split, and the folder in which the splits lie."""
    named, certain, patterns = {}, set(), dict[tuple[Path, str], set[str]]()
    for path in files:
        folders, name = path.relative_to(root).parts[:-1], path.name.lower()
        depth = next((i for i, part in enumerate(folders) if part.lower() in _SPLIT_OF), None)
        if depth is not None:
            named[path] = _SPLIT_OF[folders[depth].lower()], root.joinpath(*folders[:depth])
            certain.add(path)
        elif (words := _SPLIT_WORD.findall(name)) and _may_be_a_split(name):
            named[path] = _SPLIT_OF[words[-1]], path.parent
            if _ONLY_A_SPLIT.fullmatch(name):
                certain.add(path)
            pattern = re.sub(r"-of-|[-_\d]", "", _SPLIT_WORD.sub("*", name))
            patterns.setdefault((path.parent, pattern), set()).add(named[path][0])
    has_twins = any("train" in splits and len(splits) > 1 for splits in patterns.values())
    if has_twins or any(named[path][0] == "train" for path in certain):
        return named
    return {path: named[path] for path in certain if suffix_of(path.name) in RECORD_SUFFIXES}


def _is_card(path: Path) -> bool:
    return path.is_file() and bool(_CARD_HEADER.match(path.read_bytes()[:2000]))


def _may_be_a_split(name: str) -> bool:
    return suffix_of(name) in KNOWN_SUFFIXES and suffix_of(name) not in _PAGES
