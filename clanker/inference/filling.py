"""Requests that fill a text's gaps, or write some of its words again."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from clanker.errors import UsageError
from clanker.inference.generation import NO_GAPS
from clanker.inference.request import Doubt, Lengths, Part, Request
from clanker.inference.text_model import TextModel
from clanker.model import lengths_for_rewriting

GAP = re.compile(r"<\|mask(?::(?:([1-9]\d{0,5})|(\d{1,6})-(\d{1,6})))?\|>")
LONGEST_OPEN_GAP = 64  # each length takes a few passes

Span = tuple[int, int]  # of a text's characters


def filled(model: TextModel, text: str, number: int = 0) -> Request:
    """`<|mask:8|>` is a gap of eight tokens, and `<|mask:1-8|>` one of one to eight."""
    gaps = {match.span(): _gap_of(match) for match in GAP.finditer(text)}
    if not gaps:
        raise UsageError(
            "The text has no gap. Mark one as <|mask:8|> for eight tokens, or as <|mask:1-8|> for "
            "as many of those as fit best."
        )
    return _with_gaps(model, text, gaps, number)


def between(model: TextModel, before: Request, suffix: Sequence[int]) -> Request:
    """The continuation `before`, which now has to lead to the suffix within its new tokens."""
    _check_fills_gaps(model)
    prompt, most = before.parts
    assert isinstance(most, int)
    parts = (prompt, Lengths(0, min(most, LONGEST_OPEN_GAP)), suffix)
    return replace(before, parts=parts, stop_ids=frozenset(), suffix_tokens=len(suffix))


def rewritten(model: TextModel, text: str, words: Iterable[str | Span], number: int = 0) -> Request:
    """Each of `words` is a span of the text, or whole words of it, wherever they stand."""
    spans = sorted({span for each in words for span in _spans_of(each, text)})
    joined: list[Span] = []
    for start, stop in spans:
        if joined and not text[joined[-1][1] : start].strip(" "):
            start, stop = joined[-1][0], max(joined.pop()[1], stop)
        joined.append((start, stop))
    gaps: dict[Span, Part] = {}
    for start, stop in joined:
        tokens = len(model.tokenizer.encode(" " + text[start:stop]))
        if tokens > LONGEST_OPEN_GAP:
            raise UsageError(
                f"At most {LONGEST_OPEN_GAP} tokens in a row can be written again, and "
                f"{text[start:stop][:40]!r}... has {tokens:,}."
            )
        shortest, longest = lengths_for_rewriting(tokens)
        gaps[start, stop] = Lengths(shortest, min(longest, LONGEST_OPEN_GAP))
    if not gaps:
        raise UsageError("Name some words of the text to write again.")
    return _with_gaps(model, text, gaps, number)


def doubted(model: TextModel, text: str, count: int, number: int = 0) -> Request:
    """The text, with its `count` least likely words written again."""
    _check_fills_gaps(model)
    ids, first = model.tokenizer.encode(text), len(model.start)
    pieces = [model.spellings[id_] for id_ in ids]
    pairs = enumerate(itertools.pairwise(pieces), start=1)
    edges = [at for at, (one, other) in pairs if not (_in_word(one[-1:]) and _in_word(other[:1]))]
    # A space that is a token of its own belongs to the word after it.
    edges = [0, *(at for at in edges if pieces[at - 1] != " "), len(ids)]
    words = tuple(
        (first + start, first + stop)
        for start, stop in itertools.pairwise(edges)
        if any(map(_in_word, "".join(pieces[start:stop]))) and stop - start <= LONGEST_OPEN_GAP // 2
    )
    if count < 1 or not words:
        raise UsageError("There is no word to write again.")
    return Request([model.start + ids], number=number, hidden=first, doubt=Doubt(words, count))


def _in_word(character: str) -> bool:
    return character.isalnum() or character == "\ufffd"  # which is part of a letter's bytes


def _gap_of(match: re.Match[str]) -> Part:
    length, shortest, longest = match.groups()
    if longest is None:
        return int(length or 1)
    if not (int(shortest) <= int(longest) and 0 < int(longest) <= LONGEST_OPEN_GAP):
        raise UsageError(
            f"The lengths of {match[0]} must rise, and end between 1 and {LONGEST_OPEN_GAP}."
        )
    return Lengths(int(shortest), int(longest))


def _spans_of(words: str | Span, text: str) -> list[Span]:
    if not isinstance(words, str):
        if not 0 <= words[0] < words[1] <= len(text):
            raise UsageError(f"{list(words)} is no span of the text's {len(text):,} characters.")
        return [words]
    found = re.finditer(rf"(?<!\w){re.escape(words.strip())}(?!\w)", text) if words.strip() else ()
    if not (spans := [match.span() for match in found]):
        raise UsageError(f"The text does not have the words {words[:80]!r}, in that letter case.")
    return spans


def _with_gaps(model: TextModel, text: str, gaps: dict[Span, Part], number: int) -> Request:
    _check_fills_gaps(model)
    parts: list[Part] = [model.start]
    done = 0
    for (start, stop), gap in gaps.items():
        # A trailing space is left to the gap's first token.
        parts += [model.tokenizer.encode(text[done:start].removesuffix(" ")), gap]
        done = stop
    parts.append(model.tokenizer.encode(text[done:]))
    opens_text = not parts[1] and isinstance(parts[2], Lengths) and not text.startswith(" ")
    healing = model.text_start if opens_text else None
    return Request(parts, number=number, healing=healing, hidden=len(model.start))


def _check_fills_gaps(model: TextModel) -> None:
    if model.files.is_drafter:
        raise UsageError("A drafter cannot fill gaps: its parent never sees the text after one.")
    if not model.kind.fills_gaps:
        raise UsageError(NO_GAPS)
