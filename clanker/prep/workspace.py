"""A data folder while it is being made. prep.json says how far it has come.

Only files that prep.json accounts for are ever replaced or deleted.
"""

import dataclasses
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clanker.console.log import counted, log
from clanker.data.chat_format import CHAT_FILE, ChatFormat
from clanker.data.folder import DATA_FORMAT, META_FILE, TOKENIZER_FILE, ShardRecord, Split
from clanker.data.rows import Rows
from clanker.data.shards import write_shard
from clanker.data.stored_options import StoredOptions
from clanker.data.tokenizer import Tokenizer
from clanker.errors import DamagedError, UsageError
from clanker.hub_client.downloads import download_folder
from clanker.options import flag_name
from clanker.prep.encoder import Encoder
from clanker.prep.holdout import Holdout
from clanker.prep.mixture import SourcePosition
from clanker.prep.specs import STATE_FILE, data_key, is_hub
from clanker.serialization.manifest import (
    FileRecord,
    read_manifest,
    record_file,
    verify_files,
    write_manifest,
)
from clanker.serialization.tables import Table, to_table
from clanker.system.disk import link_or_copy

_SMALL_FILES = (TOKENIZER_FILE, CHAT_FILE, META_FILE)
_OUR_FILES = re.compile(
    "|".join([r"(train|val)-\d{5}\.safetensors", *map(re.escape, _SMALL_FILES)])
)
_SCRATCH = ".downloads"


class OtherTokensError(UsageError):
    """A rebuild does not give the tokens that it must."""


@dataclass(frozen=True)
class PrepState:
    """The last point from which prep can go on: a shard's end."""

    options: StoredOptions
    pins: dict[str, str]
    fast: bool = True
    holdout: Holdout | None = None  # None until the tokenizer and the validation split exist
    shards: tuple[ShardRecord, ...] = ()
    files: dict[str, FileRecord] = field(default_factory=dict)
    places: tuple[SourcePosition, ...] = ()
    withheld: int = 0  # training documents that the holdout has claimed so far
    skipped: dict[str, int] = field(default_factory=dict)  # in validation, and by the chat template
    holds_conversations: bool = False  # so the tokenizer needs a chat format
    chat: ChatFormat | None = None
    findings: Table = field(default_factory=dict)  # for the summary, from before the first shard

    @property
    def train_tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == "train")


class Workspace:
    def __init__(
        self,
        path: Path,
        options: StoredOptions,
        pins: dict[str, str],
        expected: Mapping[str, FileRecord] | None = None,
    ) -> None:
        """With `expected`, a file that comes out otherwise raises OtherTokensError."""
        self.path, self.scratch = path, download_folder(path / _SCRATCH)
        self._expected = expected
        self.state = PrepState(options, pins)
        if (path / STATE_FILE).exists():
            self._resume()
        elif foreign := self._our_files():
            raise UsageError(
                f"{foreign[0]} is in the way, and prep did not write it. Choose another --out-dir."
            )
        self.save()
        if self.state.holdout is None:
            self._reuse_smaller()

    def save(self, **changes: object) -> None:
        self.state = dataclasses.replace(self.state, **changes)  # type: ignore[arg-type]
        write_manifest(self.path / STATE_FILE, self.state, DATA_FORMAT)

    def add_file(self, name: str) -> None:
        """Record a finished file. prep.json lists it after the next `save`."""
        files = {**self.state.files, name: record_file(self.path / name)}
        if self._expected and name != CHAT_FILE and self._expected.get(name) != files[name]:
            raise OtherTokensError(f"{name} differs")
        self.state = dataclasses.replace(self.state, files=files)

    def add_shard(self, split: Split, rows: Rows, vocab_size: int) -> None:
        number = sum(shard.split == split for shard in self.state.shards)
        conversations = int((~rows.scored[rows.lengths.cumsum() - 1]).sum())
        shard = ShardRecord(
            f"{split}-{number:05d}.safetensors",
            split,
            len(rows.tokens),
            len(rows.lengths),
            conversations or None,
        )
        (self.path / shard.name).unlink(missing_ok=True)  # it may be a link into another folder
        write_shard(self.path / shard.name, rows.tokens, rows.lengths, vocab_size, rows.scored)
        self.add_file(shard.name)
        self.state = dataclasses.replace(self.state, shards=(*self.state.shards, shard))

    def start_over(self, **settled: bool) -> None:
        """Delete the work so far. `settled` are the fields of the state that are known better."""
        self.state = PrepState(self.state.options, self.state.pins)
        self.save(**settled)
        for path in self._our_files():
            path.unlink()

    def encoder(self, tokenizer: Tokenizer, chat: ChatFormat | None) -> Encoder:
        return Encoder(tokenizer, chat, self.state.options, fast=self.state.fast)

    def remove_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _our_files(self) -> list[Path]:
        return sorted(path for path in self.path.iterdir() if _OUR_FILES.fullmatch(path.name))

    def _resume(self) -> None:
        options, pins = self.state.options, self.state.pins
        try:
            found = read_manifest(self.path / STATE_FILE, PrepState, DATA_FORMAT)
        except DamagedError as error:
            raise DamagedError(
                f"{error} Delete it and its shards, or use another folder."
            ) from None
        has_shards = found.train_tokens or (self.path / META_FILE).exists()
        if found.options.uses_legacy_rules and has_shards:  # a run may depend on its tokens
            options = dataclasses.replace(options, rules=None)
            self.state = PrepState(options, pins)
        # Options that only let through what had stopped prep leave its earlier work as it is.
        lenient = dataclasses.replace(
            found.options,
            skip_bad=found.options.skip_bad or options.skip_bad,
            encoding=found.options.encoding or options.encoding,
        )
        if data_key(lenient, found.pins) == data_key(options, pins):
            if self._is_intact(self.path, found):
                self.state = dataclasses.replace(found, options=options, pins=found.pins | pins)
                return
        elif lenient != options and found.train_tokens:
            raise other_options_error(self.path, found.options, options)
        elif found.train_tokens:
            log.warning("The text has changed since this prep began, so it starts over.")
        self.start_over()

    def _reuse_smaller(self) -> None:
        """Begin with the work of a neighbouring folder that differs only by a smaller --scale."""
        options, pins = self.state.options, self.state.pins
        best: tuple[Path, PrepState] | None = None
        for path in sorted(self.path.absolute().parent.glob(f"*/{STATE_FILE}")):
            try:
                found = read_manifest(path, PrepState, DATA_FORMAT)
            except UsageError:
                continue
            scaled = dataclasses.replace(found.options, scale=options.scale)
            if (
                found.holdout is not None
                and found.options.max_tokens < options.max_tokens
                and data_key(scaled, found.pins) == data_key(options, pins)
                and all(found.pins.get(spec) == pin for spec, pin in pins.items() if is_hub(spec))
                and (best is None or found.train_tokens > best[1].train_tokens)
            ):
                best = path.parent, found
        if best is not None and self._is_intact(*best):
            folder, found = best
            for name in found.files:
                link_or_copy(folder / name, self.path / name)
            self.state = found
            self.save(options=options, pins=found.pins | pins)
            shards = counted(len(found.shards), "shard")
            log.info("Reusing the tokenizer and %s of %s.", shards, folder)

    @staticmethod
    def _is_intact(folder: Path, state: PrepState) -> bool:
        try:
            verify_files(folder, state.files)
        except DamagedError as error:
            log.warning("%s That work is done again.", error)
            return False
        return True


def other_options_error(path: Path, made: StoredOptions, asked: StoredOptions) -> UsageError:
    had, wanted = to_table(made), to_table(dataclasses.replace(asked, rules=made.rules))
    differences = [
        f"{flag_name(name)} was {had.get(name, 'unset')}, and is {wanted.get(name, 'unset')}"
        for name in {**had, **wanted}
        if had.get(name) != wanted.get(name)
    ]
    cause = "; ".join(differences) or "its source files have changed since"
    return UsageError(
        f"{path} was made from other options or text: {cause}. Data never changes under a run, "
        "so choose another --out-dir."
    )
