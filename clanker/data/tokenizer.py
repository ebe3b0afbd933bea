"""The tokenizer of a data folder or a checkpoint.

Text stays text: whatever it spells, `encode` never turns it into a control id, such as the mask.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from clanker.console.suggestions import program
from clanker.errors import DamagedError, unreadable_as

EOT_TOKEN = "<|endoftext|>"
MASK_TOKEN = "<|mask|>"
# A tokenizer from elsewhere keeps its own spelling. The first one found is used.
EOT_SPELLINGS = (EOT_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
MASK_SPELLINGS = (MASK_TOKEN, "<mask>", "[MASK]")

_SLICE_CHARACTERS = 8192
_TOKENS_OF_A_CUT = 16  # at most, that cutting a text adds

BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


def find_token(backend: tokenizers.Tokenizer, spellings: Sequence[str]) -> int | None:
    """The id of the first of `spellings` that is an added token, and so not an ordinary word."""
    added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
    return next((added[spelling] for spelling in spellings if spelling in added), None)


def whole_characters(text: str) -> str:
    """Replace half a surrogate pair, which JSON can spell but is no character, by U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Tokenizer:
    def __init__(self, definition: str, where: str = "The tokenizer") -> None:
        """`definition` is the content of a tokenizer.json."""
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise DamagedError(f"{where} is not a valid tokenizer.json: {error}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        eot_id = find_token(self._backend, EOT_SPELLINGS)
        mask_id = find_token(self._backend, MASK_SPELLINGS)
        if eot_id is None or mask_id is None:
            raise DamagedError(
                f"{where} lacks {EOT_TOKEN} or {MASK_TOKEN}. "
                f"`{program()} prep --tokenizer` adds them."
            )
        self.definition = definition
        self.added_tokens = self._backend.get_added_tokens_decoder()
        self.eot_id: int = eot_id
        self.mask_id: int = mask_id
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        with unreadable_as(DamagedError, path):
            return cls(path.read_bytes().decode("utf-8-sig", errors="replace"), str(path))

    def encode(self, text: str) -> list[int]:
        """No start token or end-of-text is added. Half a surrogate pair is read as U+FFFD."""
        text = whole_characters(text)
        return self.spell_out(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_with_markers(self, text: str) -> list[int]:
        """As `encode`, but a special token that the text spells is that token, unless the mask."""
        (encoding,) = self._with_markers.encode_batch_fast(
            [whole_characters(text)], add_special_tokens=False
        )
        spelled = self.encode(self.decode([self.mask_id]))
        return [
            each for id_ in encoding.ids for each in (spelled if id_ == self.mask_id else [id_])
        ]

    @cached_property
    def _with_markers(self) -> tokenizers.Tokenizer:
        backend = self.copy_backend()
        backend.encode_special_tokens = False
        return backend

    def exceeds(self, text: str, most_tokens: int) -> bool:
        """Whether a text is clearly longer than that, told without encoding all of a long one."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = whole_characters(text[start : start + _SLICE_CHARACTERS])
            (encoding,) = self._with_markers.encode_batch_fast([piece], add_special_tokens=False)
            count += len(encoding) - _TOKENS_OF_A_CUT
            if count > most_tokens:
                return True
        return False

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self.spell_out(encoding.ids) for encoding in encodings]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Special tokens are spelled out, not dropped."""
        return self._backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def byte_lengths(self) -> np.ndarray:
        """For each id, the UTF-8 bytes of text that it stands for: 0 for a special token."""
        lengths = np.zeros(self.vocab_size, np.int64)
        byte_level = '"ByteLevel"' in json.dumps(self._table["pre_tokenizer"])
        for token, id_ in self._backend.get_vocab().items():
            if id_ in self.added_tokens:
                lengths[id_] = 0 if id_ in self.control_ids else len(token.encode())
            else:
                lengths[id_] = len(token) if byte_level else self._piece_bytes(token)
        if self.unknown_id is not None:
            lengths[self.unknown_id] = 0
        return lengths

    def copy_backend(self) -> tokenizers.Tokenizer:
        """A `tokenizers` object with this one's settings, for the caller to change."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def start_id(self) -> int | None:
        """The token that it puts before a text in `transformers`. Those that we train have none."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return encoding.ids[0] if encoding.sequence_ids[:2] == [None, 0] else None

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of the unknown token. Tokenizers that we train have none."""
        model = self._table["model"]
        if model.get("unk_token"):
            return self._backend.token_to_id(model["unk_token"])
        return model.get("unk_id")

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids that no text encodes to."""
        special = {id_ for id_, token in self.added_tokens.items() if token.special}
        return frozenset(special - {self.unknown_id} | {self.eot_id, self.mask_id})

    @cached_property
    def _table(self) -> dict[str, Any]:
        table = json.loads(self.definition)
        model = {key: item for key, item in table["model"].items() if not isinstance(item, list)}
        return {"pre_tokenizer": table.get("pre_tokenizer"), "model": {**model, "vocab": None}}

    def _piece_bytes(self, token: str) -> int:
        if BYTE_FALLBACK.fullmatch(token):
            return 1
        if prefix := self._table["model"].get("continuing_subword_prefix"):
            token = token.removeprefix(prefix) if token.startswith(prefix) else " " + token
        return len(token.replace("▁", " ").encode())

    def spell_out(self, ids: list[int]) -> list[int]:
        """Replace control ids by their letters: some vocabularies hold them as ordinary pieces."""
        if self.control_ids.isdisjoint(ids):
            return ids
        spelled = []
        for id_ in ids:
            if id_ not in self.control_ids:
                spelled.append(id_)
                continue
            for character in self._backend.id_to_token(id_) or "":
                pieces = self._backend.model.tokenize(character)
                spelled += [piece.id for piece in pieces if piece.id not in self.control_ids]
        return spelled
