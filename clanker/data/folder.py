"""A finished data folder: tokenizer.json, shards, and meta.json, which marks it complete."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from clanker.console.suggestions import program
from clanker.data.chat_format import CHAT_FILE, ChatFormat
from clanker.data.stored_options import StoredOptions
from clanker.errors import DamagedError, UsageError
from clanker.serialization.manifest import FileRecord, read_manifest, verify_files
from clanker.serialization.tables import Table

if TYPE_CHECKING:
    import numpy as np

    from clanker.data.shards import TokenStream
    from clanker.data.tokenizer import Tokenizer

DATA_FORMAT = 1
META_FILE = "meta.json"
TOKENIZER_FILE = "tokenizer.json"

Split = Literal["train", "val"]


@dataclass(frozen=True)
class ShardRecord:
    name: str
    split: Split
    tokens: int
    documents: int
    conversations: int | None = None  # among the documents


@dataclass(frozen=True)
class DataMeta:
    documents: int  # of both splits
    train_tokens: int
    val_tokens: int
    vocab_size: int  # special tokens included
    eot_id: int
    mask_id: int
    fingerprint: str  # of the tokenizer and the shards: not of paths, options or times
    options: StoredOptions  # with defaults filled in
    shards: tuple[ShardRecord, ...]  # in stream order
    files: dict[str, FileRecord]  # the shards, the tokenizer and its chat format
    key: str  # of the options, with local files known by their content
    pins: dict[str, str]  # for each source, its Hub revision or its content's digest
    summary: Table = field(default_factory=dict)
    chat: ChatFormat | None = None  # as in CHAT_FILE. A rebuild takes it from here
    start_id: int | None = None  # the first token of each document of plain text

    @property
    def conversations(self) -> int:
        return sum(shard.conversations or 0 for shard in self.shards)


@dataclass(frozen=True)
class DataFolder:
    path: Path
    meta: DataMeta

    @classmethod
    def open(cls, path: Path) -> "DataFolder":
        """Read meta.json alone. Call `verify` before trusting the other files."""
        if not path.is_dir():
            raise UsageError(f"There is no data folder {path}. Make one with `{program()} prep`.")
        if not (path / META_FILE).exists():
            raise UsageError(
                f"{path} has no {META_FILE}, so it is not a finished data folder. "
                "If it holds your text, give it to `clanker prep` as --source, with another "
                "--out-dir. If a prep was interrupted, the same command resumes it."
            )
        return cls(path, read_manifest(path / META_FILE, DataMeta, DATA_FORMAT))

    @property
    def tokenizer_file(self) -> Path:
        return self.path / TOKENIZER_FILE

    def verify(self, split: Split | None = None) -> None:
        """Check the tokenizer and the shards, of one split or both, against meta.json."""
        shards = [shard.name for shard in self.meta.shards if split in (None, shard.split)]
        small = [name for name in (TOKENIZER_FILE, CHAT_FILE) if name in self.meta.files]
        try:
            verify_files(self.path, self.meta.files, [*small, *shards])
        except DamagedError as error:
            raise DamagedError(f"{error} Restore that file, or prepare the data again.") from None

    def byte_lengths(self, tokenizer: "Tokenizer") -> "np.ndarray":
        """As `Tokenizer.byte_lengths`, scaled to count the validation text's own bytes."""
        return tokenizer.byte_lengths() * self.meta.summary.get("text_bytes_scale", 1)

    def stream(self, split: Split) -> "TokenStream":
        from clanker.data.shards import TokenStream  # numpy, which `status` can do without

        shards = [shard for shard in self.meta.shards if shard.split == split]
        return TokenStream(
            [self.path / shard.name for shard in shards],
            [shard.tokens for shard in shards],
            has_conversations=any(shard.conversations for shard in shards),
        )
