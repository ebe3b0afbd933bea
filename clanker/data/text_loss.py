"""What a tokenizer loses of a text, and how many bytes that text really has.

Some tokenizers drop or rewrite characters. A model then predicts a simpler text than the user's.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from clanker.data.tokenizer import Tokenizer

_WINDOWS, _WINDOW_CHARS = 50, 1000
_MAX_COUNTED_CHARS = 4_000_000
_MIN_SHARE = 0.002
_EXAMPLE_CHARS = 60


def loss_warning(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """The share of a sample of `texts` that is lost, with an example. None if next to none is."""
    windows = _windows(texts, _WINDOWS, _WINDOW_CHARS)
    losses = [_lost(tokenizer, window) for window in windows]
    lost = sum(losses, Counter[str]())
    share = _size_bytes(lost) / max(sum(len(window.encode()) for window in windows), 1)
    if share < _MIN_SHARE:
        return None
    worst = windows[int(np.argmax(list(map(_size_bytes, losses))))]
    parts = (worst[at : at + _EXAMPLE_CHARS] for at in range(0, len(worst), _EXAMPLE_CHARS))
    example = max(parts, key=lambda part: _size_bytes(_lost(tokenizer, part)))
    characters = " ".join(repr(character) for character, _ in lost.most_common(8))
    return (
        f"This tokenizer loses {share:.1%} of the text's bytes: it drops or rewrites characters "
        f"such as {characters}. {example!r} comes back as "
        f"{tokenizer.decode(tokenizer.encode(example))!r}. The model cannot learn what is lost, "
        "so its bits per byte will look better than a lossless tokenizer's."
    )


def text_bytes_scale(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    """The bytes of `texts`, over the bytes that their tokens spell: 1 if nothing is lost."""
    byte_lengths = tokenizer.byte_lengths()

    def ratio(windows: list[str]) -> float:
        spelled = sum(int(byte_lengths[ids].sum()) for ids in tokenizer.encode_batch(windows))
        return max(sum(len(window.encode()) for window in windows), 1) / max(spelled, 1)

    if ratio(_windows(texts, _WINDOWS, _WINDOW_CHARS)) == 1:
        return 1.0
    return ratio(_windows(texts, _MAX_COUNTED_CHARS // 20_000, 20_000))


def own_byte_lengths(tokenizer: Tokenizer, texts: Sequence[str]) -> np.ndarray:
    """As `Tokenizer.byte_lengths`, scaled so that the tokens of `texts` add up to their bytes."""
    return tokenizer.byte_lengths() * text_bytes_scale(tokenizer, texts)


def _windows(texts: Sequence[str], count: int, chars: int) -> list[str]:
    """All of the texts if they have under `count * chars` characters, or else an even sample."""
    places = ((text, start) for text in texts for start in range(0, len(text), chars))
    stride = sum(map(len, texts)) // (count * chars) + 1
    return [
        text[start : start + chars] for text, start in itertools.islice(places, 0, None, stride)
    ]


def _lost(tokenizer: Tokenizer, text: str) -> Counter[str]:
    ids = [id_ for id_ in tokenizer.encode(text) if id_ != tokenizer.unknown_id]
    return Counter(text) - Counter(tokenizer.decode(ids))


def _size_bytes(characters: Counter[str]) -> int:
    return sum(len(character.encode()) * count for character, count in characters.items())
