"""Which tokens each pass has settled, for a client that shows the text being denoised."""

import numpy as np

from clanker.data.tokenizer import Tokenizer
from clanker.inference.generation import Generation
from clanker.serialization.tables import Table

_REACH = 3  # tokens before one, that may hold the first bytes of its character


class Trace:
    """A frame has the text's `length` in tokens, and `tokens` as [place, text, pass].

    The pass of a given token is 0. A place comes again if its text has changed.
    """

    def __init__(self, tokenizer: Tokenizer, with_given: bool) -> None:
        self.frames: list[Table] = []
        self._tokenizer, self._with_given = tokenizer, with_given
        self._word = tokenizer.encode("a")  # before which no decoder drops a space
        self._shown: dict[int, tuple[str, int]] = {}
        self._length = 0
        self._choosing_passes: int | None = None

    def record(self, generation: Generation) -> None:
        if not generation.is_laid_out:
            return
        state, request = generation.state, generation.request
        if self._choosing_passes is None:
            self._choosing_passes = generation.passes - bool((state.is_new & ~state.masked).any())
        passes = generation.passes - self._choosing_passes
        first = request.hidden if self._with_given else request.given_tokens
        settled = (first + np.flatnonzero(~state.masked[first:])).tolist()
        fresh = {place for place in settled if place not in self._shown}
        tokens = []
        for place in settled:
            if not fresh.isdisjoint(range(place - _REACH, place + 1)):
                text, old = self._text_at(generation, place), self._shown.get(place)
                number = old[1] if old else passes * bool(state.is_new[place])
                if old != (text, number):
                    self._shown[place] = text, number
                    tokens.append([place - first, text, number])
        if tokens or len(state.tokens) != self._length:
            self._length = len(state.tokens)
            frame = {"pass": passes, "length": self._length - first, "tokens": tokens}
            self.frames.append(frame | {"choosing_passes": self._choosing_passes})

    def _text_at(self, generation: Generation, place: int) -> str:
        state, decode, start = generation.state, self._tokenizer.decode, place
        while (
            start > max(place - _REACH, generation.request.hidden) and not state.masked[start - 1]
        ):
            start -= 1
        ids = [*self._word, *state.tokens[start : place + 1]]
        before, after = (decode(each).rstrip("\ufffd") for each in (ids[:-1], ids))
        return after[len(before) :].lstrip("\ufffd")  # the ids may begin within a character
