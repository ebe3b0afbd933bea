"""What a request does to the logits: its penalties, its bias and its grammar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clanker.model import Shaping
from clanker.serving.errors import ApiError
from clanker.serving.grammar import Matcher
from clanker.serving.protocol import Body


@dataclass(frozen=True)
class Penalties:
    """As in OpenAI's API, but for `repetition`, which is CTRL's and also counts the prompt."""

    frequency: float
    presence: float
    repetition: float
    bias: dict[int, float]

    @classmethod
    def of(cls, body: Body, vocab_size: int) -> "Penalties":
        bias = {}
        for key, value in (body.logit_bias or {}).items():
            if not (key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
                message = f"The keys of logit_bias must be token ids from 0 to {vocab_size - 1}."
                raise ApiError(400, message, "logit_bias")
            bias[int(key)] = value
        amounts = (body.frequency_penalty or 0, body.presence_penalty or 0)
        return cls(*amounts, body.repetition_penalty or 1, bias)

    def __bool__(self) -> bool:
        return bool(self.frequency or self.presence or self.repetition != 1 or self.bias)


class RequestShaper:
    """For one sequence."""

    def __init__(
        self, penalties: Penalties, given: Sequence[int], vocab_size: int, matcher: Matcher | None
    ) -> None:
        self._penalties, self.matcher = penalties, matcher
        self._bias = np.zeros(vocab_size, np.float32)
        self._bias[list(penalties.bias)] = list(penalties.bias.values())
        self._penalty = np.ones(vocab_size, np.float32)
        self._penalty[list(given)] = penalties.repetition

    def __call__(self, written: Sequence[int]) -> Shaping:
        bias, penalty, asked = self._bias.copy(), self._penalty.copy(), self._penalties
        ids, counts = np.unique(np.array(written, np.int64), return_counts=True)
        bias[ids] -= asked.frequency * counts + asked.presence
        penalty[ids] = asked.repetition
        if self.matcher is not None:
            bias[~self.matcher.allowed_after(written)] = -np.inf
        return Shaping(bias, penalty)
