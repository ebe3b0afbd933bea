"""An assistant's text as its reasoning, its content and its tool calls."""

from dataclasses import dataclass, field

from clanker.data.messages import END_THINK, THINK
from clanker.serialization.tables import Table
from clanker.serving.tool_calls import CallForm


@dataclass(frozen=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Table] = field(default_factory=list)


@dataclass(frozen=True)
class AnswerReader:
    is_thinking: bool = False  # whether the prompt has opened the reasoning
    form: CallForm | None = None
    tool_names: frozenset[str] = frozenset()
    most_calls: int | None = None

    def parts(self, text: str, is_whole: bool) -> Parts:
        """As a text grows, its reasoning and its content only grow. Calls come once it is whole."""
        reasoning, opening = "", text.lstrip()
        if self.is_thinking or opening.startswith(THINK):
            reasoning, end, text = opening.removeprefix(THINK).partition(END_THINK)
            reasoning = (reasoning if end or is_whole else _sure(reasoning, END_THINK)).strip()
            text = text.lstrip()
        elif not is_whole and THINK.startswith(opening):
            return Parts()
        if self.form is None:
            return Parts(reasoning, text)
        start = self.form.start_in(text)
        if not is_whole:
            sure = _sure(text, self.form.opener) if start is None else text[:start]
            return Parts(reasoning, sure.rstrip())
        if start is not None and (calls := self.form.calls_in(text[start:], self.tool_names)):
            return Parts(reasoning, text[:start].rstrip(), calls[: self.most_calls])
        return Parts(reasoning, text)


def _sure(text: str, tag: str) -> str:
    """Less an end that may be the start of the tag."""
    counts = range(min(len(tag), len(text)), 0, -1)
    return next((text[:-count] for count in counts if text.endswith(tag[:count])), text)
