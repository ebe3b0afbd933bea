"""Getting a tokenizer: training one, or adopting one and giving it the tokens that we need."""

import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from clanker.data.chat_format import CHAT_SOURCE_FILES, CHATML_MARKERS
from clanker.data.folder import TOKENIZER_FILE
from clanker.data.tokenizer import (
    EOT_SPELLINGS,
    EOT_TOKEN,
    MASK_SPELLINGS,
    MASK_TOKEN,
    Tokenizer,
    find_token,
)
from clanker.errors import UsageError
from clanker.hub_client.downloads import download_model
from clanker.prep.encoder import pieces_of
from clanker.prep.specs import tokenizer_path

_SPECIAL_TOKENS = [EOT_TOKEN, MASK_TOKEN]
_LONGEST_WORD = 1024
_LONG_WORD = re.compile(
    "|".join(f"{kind}{{{2 * _LONGEST_WORD}}}" for kind in (r"\w", r"\s", r"[^\w\s]"))
)
_UNIGRAM_SEED_FACTOR = 3
_UNIGRAM_SHRINK = 0.75


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, kind: str, *, for_chat: bool = False
) -> Tokenizer:
    """Byte-level, so every text has an encoding. A small corpus may yield fewer entries."""
    special = [*_SPECIAL_TOKENS, *(CHATML_MARKERS if for_chat else ())]
    entries = vocab_size - len(special)
    if entries < 256:
        raise UsageError(
            f"--vocab-size must be {256 + len(special)} or more, to hold every byte and "
            f"{', '.join(special)}."
        )
    pieces = [piece for text in texts for piece in pieces_of(text)]
    train = _train_unigram if kind == "unigram" else _train_bpe
    with ThreadPoolExecutor(1) as pool:  # the main thread stays free to hear a signal
        backend = pool.submit(train, pieces, entries).result()
    backend.add_special_tokens(special)
    return Tokenizer(backend.to_str())


def cut_long_words(text: str) -> Iterator[str]:
    """The text, cut within its very long words, on which training takes quadratic time."""
    start = 0
    for cut in range(_LONGEST_WORD, len(text), _LONGEST_WORD):
        if _LONG_WORD.match(text, cut - _LONGEST_WORD):
            yield text[start:cut]
            start = cut
    yield text[start:]


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _train_bpe(pieces: list[str], entries: int) -> tokenizers.Tokenizer:
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=entries, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(pieces, trainer)
    return backend


def _train_unigram(pieces: list[str], entries: int) -> tokenizers.Tokenizer:
    """Kudo's unigram model by Viterbi training, pruned from a larger BPE vocabulary.

    The library's own trainer gives other scores on every run, and a rebuild needs the same ones.
    Here everything follows from whole-number counts.
    """
    backend = _train_bpe(pieces, entries * _UNIGRAM_SEED_FACTOR)
    tokens = sorted(vocabulary := backend.get_vocab(), key=lambda token: vocabulary[token])
    size = len(tokens)
    while True:
        counts = np.zeros(len(tokens), np.int64)
        for start in range(0, len(pieces), 64):
            encodings = backend.encode_batch_fast(pieces[start : start + 64])
            ids = [id_ for encoding in encodings for id_ in encoding.ids]
            counts += np.bincount(ids, minlength=len(tokens))
        size = max(int(size * _UNIGRAM_SHRINK), entries)
        pairs = zip(tokens, counts.tolist(), strict=True)
        ranked = sorted(pairs, key=lambda pair: (len(pair[0]) > 1, -pair[1], pair[0]))[:size]
        scores = np.log([(count + 0.5) / (counts.sum() + size) for _, count in ranked]).round(4)
        settled, tokens = len(ranked) == len(tokens) <= entries, [token for token, _ in ranked]
        backend = _byte_level(models.Unigram(list(zip(tokens, scores.tolist(), strict=True))))
        if settled:
            return backend


def locate_tokenizer(name: str) -> Path:
    """The tokenizer.json of a file, a folder or a Hub id, with its chat format beside it."""
    path = tokenizer_path(name)
    if path is None and name.endswith(".json"):
        raise UsageError(f"--tokenizer {name}: there is no such file.")
    path = path or Path(download_model(name, [TOKENIZER_FILE, *CHAT_SOURCE_FILES])) / TOKENIZER_FILE
    if not path.exists():
        raise UsageError(f"{name} has no {TOKENIZER_FILE}.")
    return path


def with_chat_markers(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with the default template's markers, after all its other tokens."""
    added = {token.content for token in tokenizer.added_tokens.values()}
    if not (missing := [marker for marker in CHATML_MARKERS if marker not in added]):
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.add_special_tokens(missing)
    return Tokenizer(backend.to_str())


def adopt_tokenizer(name: str) -> Tokenizer:
    """From a file, a folder or the Hub. One that lacks nothing is kept byte for byte."""
    path = locate_tokenizer(name)
    try:
        content = path.read_bytes()
        definition = content.decode(json.detect_encoding(content))
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing more specific
        raise UsageError(f"{path} is not a valid {TOKENIZER_FILE}: {error}.") from None
    needed = (EOT_SPELLINGS, MASK_SPELLINGS)
    if missing := [spellings[0] for spellings in needed if find_token(backend, spellings) is None]:
        backend.add_special_tokens(missing)
        definition = backend.to_str()
    return Tokenizer(definition, str(path))
