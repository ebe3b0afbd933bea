"""What a SRC names, and the checks of prep's options that need no reading and no network."""

import codecs
import dataclasses
import glob
import hashlib
import os
import re
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from clanker.data.chat_format import ChatFormat
from clanker.data.folder import META_FILE, TOKENIZER_FILE
from clanker.data.options import BUILTIN_SOURCE, PrepOptions
from clanker.data.stored_options import CURRENT_RULES, StoredOptions
from clanker.errors import UsageError, unreadable_as
from clanker.hub_client.client import REPO_ID
from clanker.prep.formats import KNOWN_SUFFIXES, suffix_of
from clanker.serialization.hashes import sha256_of_content, sha256_of_file, sha256_of_table
from clanker.serialization.tables import to_table

Options = TypeVar("Options", PrepOptions, StoredOptions)

STATE_FILE = "prep.json"
MIN_VOCAB_SIZE = 258  # every byte, end-of-text and mask
_CHAT_PIN = "chat template"  # that of a local --tokenizer
_HUB_SOURCE = re.compile(r"hf:(?P<repo>[^:@]+)(?:@(?P<revision>[^:]+))?(?::(?P<config>.+))?")
_TOKEN_FILE = re.compile(r"(.*_)?(train|val)(_\d+)?\.bin")
_NOT_DATA = ("dataset_info.json", "dataset_dict.json", "state.json")  # beside saved Arrow files
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


@dataclass(frozen=True)
class Listing:
    """The files of a local source, in order. `dataset_folder` says which of them are text."""

    root: Path
    files: tuple[Path, ...]
    ignored: tuple[Path, ...] = ()  # of other kinds

    def digest(self, names: list[str] | None = None) -> str:
        """A hash of names and contents. It survives a move to another folder or machine."""
        with unreadable_as(UsageError), ThreadPoolExecutor() as pool:
            hashes = list(pool.map(sha256_of_file, self.files))
        names = names or [path.relative_to(self.root).as_posix() for path in self.files]
        return hashlib.sha256(ascii(list(zip(names, hashes, strict=True))).encode()).hexdigest()


def is_hub(spec: str) -> bool:
    return spec.startswith("hf:")


def is_local(spec: str) -> bool:
    return not is_hub(spec) and not spec.startswith("builtin:")


def parse_hub(spec: str) -> tuple[str, str | None, str | None]:
    """The repo, revision and config."""
    match = _HUB_SOURCE.fullmatch(spec)
    if match is None or not REPO_ID.fullmatch(match["repo"]):
        raise UsageError(
            f"{spec} does not name a dataset. Write hf:org/name or hf:org/name:config."
        )
    return match["repo"], match["revision"], match["config"]


def specs_of(options: StoredOptions) -> list[str]:
    return [*(options.source or ()), *filter(None, [options.val_source])]


def list_files(spec: str, suffixes: tuple[str, ...] | None = None) -> Listing:
    """`suffixes` choose among a folder's files, in place of the kinds that prep knows."""
    if spec == BUILTIN_SOURCE:
        return _standard_library()
    if not is_local(spec):
        raise UsageError(f"There is no source {spec}. The built-in one is {BUILTIN_SOURCE}.")
    path = Path(spec)
    if path.is_file():
        return Listing(path.parent, (path,))
    if path.is_dir():
        return _folder(path, suffixes)
    files: list[Path] = []
    for match in sorted(map(Path, glob.glob(spec, recursive=True))):  # noqa: PTH207
        if match.is_file():
            files.append(match)
        elif "**" not in spec:
            files += _folder(match, suffixes).files
    if not files:
        raise UsageError(f"The source {spec} is not a file or a folder, and matches no file.")
    return Listing(Path(os.path.commonpath([file.parent for file in files])), tuple(files))


def _folder(root: Path, suffixes: tuple[str, ...] | None) -> Listing:
    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.")

    found, visited = [], set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        ours = STATE_FILE in names or {META_FILE, TOKENIZER_FILE} <= set(names)
        ours = ours or {"recipe.toml", "run.json"} <= set(names)
        if (ours and Path(folder) != root) or os.path.realpath(folder) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        arrow = any(name.endswith(".arrow") for name in names) or "dataset_dict.json" in names
        kept = [
            n for n in names if not n.startswith((".", "~$")) and not (arrow and n in _NOT_DATA)
        ]
        found += [Path(folder, name) for name in kept]
    files = _of_wanted_kinds(root, found, suffixes)
    return Listing(root, tuple(sorted(files)), tuple(sorted(set(found) - set(files))))


def _of_wanted_kinds(root: Path, found: list[Path], suffixes: tuple[str, ...] | None) -> list[Path]:
    if suffixes:
        names = {path: path.name.lower() for path in found}
        files = [p for p in found if names[p].endswith(suffixes) or suffix_of(p.name) in suffixes]
    else:
        tokens = [path for path in found if _TOKEN_FILE.fullmatch(path.name)]
        files = tokens or [path for path in found if suffix_of(path.name) in KNOWN_SUFFIXES]
    if files:
        return files
    wanted = "with the suffix" if suffixes else "of a kind that prep knows:"
    others = Counter(suffix_of(path.name) or "(none)" for path in found).most_common(5)
    raise UsageError(
        f"{root} holds no file {wanted} {' '.join(suffixes or KNOWN_SUFFIXES)}. Its most common "
        f"suffixes are: {' '.join(suffix for suffix, _ in others) or 'none'}. Unpack archives, and "
        "name other kinds of plain text with --suffix, such as --suffix .py."
    )


def _standard_library() -> Listing:
    root, files = Path(sysconfig.get_path("stdlib")), []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _NOT_LIBRARY]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return Listing(root, tuple(sorted(file for file in files if file.is_file())))


def tokenizer_path(name: str | None) -> Path | None:
    """The file that --tokenizer names. None for a Hub id."""
    if name is None or not (path := Path(name).expanduser()).exists():
        return None
    return path / TOKENIZER_FILE if path.is_dir() else path


def absolute(options: Options) -> Options:
    """The same options, whatever folder they are used from later."""

    def place(spec: str) -> str:
        if not is_local(spec):
            return spec
        path = Path(spec).expanduser()
        here = str(Path.cwd()) if path.exists() else glob.escape(str(Path.cwd()))
        return os.path.normpath(Path(here, path))

    tokenizer = tokenizer_path(options.tokenizer)
    return dataclasses.replace(
        options,
        source=options.source and tuple(map(place, options.source)),
        val_source=options.val_source and place(options.val_source),
        tokenizer=str(tokenizer.absolute()) if tokenizer else options.tokenizer,
    )


def check(options: StoredOptions, *, list_local: bool = True) -> None:
    """Refuse options, with their defaults filled in, that cannot work."""
    _check_values(options)
    for spec in specs_of(options):
        if is_hub(spec):
            parse_hub(spec)
        elif list_local or not is_local(spec):
            list_files(spec, options.suffix)


def _check_values(options: StoredOptions) -> None:
    sources, weights = options.source or (), options.weight or ()
    if weights and (len(weights) != len(sources) or min(weights) <= 0):
        raise UsageError(f"Give one positive --weight for each --source, not {list(weights)}.")
    if options.tokenizer and (options.vocab_size or options.tokenizer_kind):
        raise UsageError("--tokenizer brings its own vocabulary: leave out its size and kind.")
    if not options.tokenizer and (options.vocab_size or 0) < MIN_VOCAB_SIZE:
        raise UsageError(f"--vocab-size must be {MIN_VOCAB_SIZE} or more, to hold every byte.")
    if options.keep_answers and not options.prompts:
        raise UsageError("--keep-answers is for a drafter. Give --recipe draft, or --prompts.")
    if options.tokenizer_kind not in (None, "bpe", "unigram"):
        raise UsageError(f"tokenizer_kind is bpe or unigram, not {options.tokenizer_kind!r}.")
    if (options.rules or 0) > CURRENT_RULES:
        raise UsageError("This data was prepared by a newer version of clanker. Upgrade clanker.")
    if options.max_tokens < 1000:
        raise UsageError(f"--scale is in billions of tokens, and {options.scale} is too few.")
    try:
        "".encode(codecs.lookup(options.encoding or "utf-8").name)
    except LookupError:
        raise UsageError(f"--encoding {options.encoding} is not known. Try cp1252.") from None


def local_pins(options: StoredOptions) -> dict[str, str]:
    """The digest of each input that is on this machine."""
    local = [spec for spec in specs_of(options) if not is_hub(spec)]
    pins = {spec: list_files(spec, options.suffix).digest() for spec in local}
    if options.tokenizer and (path := tokenizer_path(options.tokenizer)) and path.is_file():
        pins[options.tokenizer] = sha256_of_file(path)
        if not options.uses_legacy_rules and (chat := ChatFormat.beside(path)):
            pins[_CHAT_PIN] = sha256_of_content(chat.to_bytes())
    return pins


def data_key(options: StoredOptions, pins: dict[str, str]) -> str:
    """The name of a data folder. Local inputs count by content, and Hub ones by name."""

    def identity(spec: str | None) -> str | None:
        return spec if spec is None or is_hub(spec) else pins.get(spec, spec)

    table = to_table(options) | {
        "source": [identity(spec) for spec in options.source or ()],
        "val_source": identity(options.val_source),
        "tokenizer": identity(options.tokenizer),
    }
    if _CHAT_PIN in pins and not options.uses_legacy_rules:
        table[_CHAT_PIN] = pins[_CHAT_PIN]
    return sha256_of_table(table)[:16]
