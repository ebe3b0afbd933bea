"""How often a gap of unknown length is filled with the right words.

The corpus is a JSONL file of texts with few distinct sentences, and the model is one trained on it.
One to three words are cut from a text's first sentences. Only cuts are tried that can be filled in
one way alone, since for the others no answer is the right one.
"""

import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import clanker
from benchmarks.reporting import parser, show

_SENTENCES = 2
_MOST_WORDS = 3

Cut = tuple[str, str]  # the text before, and the text after


def cuts_of(text: str) -> Iterator[tuple[int, Cut]]:
    words = [match.span() for match in re.finditer(r"\w+", text)]
    for count in range(1, _MOST_WORDS + 1):
        for (start, _), (_, stop) in zip(words, words[count - 1 :], strict=False):
            yield count, (text[:start], text[stop:])


def decidable_cuts(texts: Sequence[str]) -> list[tuple[int, Cut, str]]:
    """Each with its count of words, and the whole text."""
    openings = {"".join(re.findall(r"[^.]*\.", text)[:_SENTENCES]) for text in texts}
    wholes = defaultdict(set)
    for opening in openings:
        for count, cut in cuts_of(opening):
            wholes[cut].add((count, opening))
    return sorted(
        (count, cut, text) for cut, each in wholes.items() if len(each) == 1 for count, text in each
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", required=True)
    options.add_argument("--corpus", type=Path, required=True)
    options.add_argument("--gaps", type=int, default=300)
    options.add_argument("--gap", default="<|mask:1-12|>")
    options.add_argument("--temperature", type=float, default=0.0)
    asked = options.parse_args()
    texts = [json.loads(line)["text"] for line in asked.corpus.read_text().splitlines()]
    tried = random.Random(0).sample(decidable_cuts(texts), asked.gaps)
    model, began = clanker.load(asked.model), time.perf_counter()
    fills = model.infill(
        [asked.gap.join(cut) for _, cut, _ in tried], temperature=asked.temperature
    )
    seconds, right = time.perf_counter() - began, defaultdict(list)
    for (count, _, whole), fill in zip(tried, fills, strict=True):
        right["right"].append(fill == whole)
        right[f"right_of_{count}"].append(fill == whole)
    shares = {name: sum(each) / len(each) for name, each in sorted(right.items())}
    show({**shares, "gaps": len(tried), "seconds": seconds}, asked.json)


if __name__ == "__main__":
    main()
