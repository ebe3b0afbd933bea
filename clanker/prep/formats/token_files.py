"""The token files of llm.c, modded-nanogpt and nanoGPT. Their ids are kept as they are."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.file_scan import FileScan
from clanker.prep.formats.not_text import HEAD_BYTES, refuse_if_not_text

_HEADER_BYTES = 1024
_HEADERS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_BLOCK_TOKENS = 1 << 20  # also about the longest document, where a file marks no ends


def read_token_files(
    paths: Sequence[Path], tokenizer: Tokenizer, scan: FileScan
) -> Iterator[np.ndarray]:
    """Documents without their end-of-text, be it before or after them. They may span files."""
    scan.choice = "token ids"
    done, total = 0, sum(path.stat().st_size for path in paths)
    scan.share_read = lambda: done / max(total, 1)
    rest = np.empty(0, np.uint32)
    for path in paths:
        for block in _blocks(path):
            done += block.nbytes
            if block.max() >= tokenizer.vocab_size or (block == tokenizer.mask_id).any():
                raise UsageError(
                    f"{path} holds ids up to {block.max()}, which do not fit --tokenizer. "
                    "Name the tokenizer that made the file."
                )
            block = np.concatenate([rest, block])
            start = 0
            for end in np.flatnonzero(block == tokenizer.eot_id).tolist():
                if end > start:
                    yield block[start:end].copy()
                start = end + 1
            rest = block[start:]
            if len(rest) > _BLOCK_TOKENS:
                yield rest
                rest = rest[:0]
    if len(rest):
        yield rest


def _blocks(path: Path) -> Iterator[np.ndarray]:
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        refuse_if_not_text(file.read(HEAD_BYTES), str(path), holds_records=True)
        file.seek(0)
        magic, version, count = np.frombuffer(file.read(12).ljust(12, b"\0"), "<i4").tolist()
        if (dtype := _HEADERS.get((magic, version))) is not None:
            expected = _HEADER_BYTES + count * np.dtype(dtype).itemsize
            if size_bytes != expected:
                raise UsageError(f"{path} has {size_bytes} bytes, and its header says {expected}.")
        elif size_bytes % 2 or magic in (known for known, _ in _HEADERS):
            raise UsageError(f"{path} is not a token file of llm.c or nanoGPT, or is cut off.")
        file.seek(_HEADER_BYTES if dtype else 0)
        while len(block := np.fromfile(file, dtype or "<u2", _BLOCK_TOKENS)):
            yield block
