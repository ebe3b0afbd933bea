"""A request's choices in OpenAI's form: whole, or as a stream of server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from clanker.serialization.tables import Table
from clanker.serving.answers import AnswerReader, Parts
from clanker.serving.scheduler import Choice


class Reply(ABC):
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: str, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[int, Parts | None] = dict.fromkeys(range(len(choices)))
        self._frames_sent = [0] * len(choices)

    @property
    def is_finished(self) -> bool:
        for choice in self.choices:
            if choice.error is not None:
                raise choice.error
        return all(choice.finish_reason is not None for choice in self.choices)

    def whole(self) -> Table:
        entries = []
        for index, choice in enumerate(self.choices):
            parts = self._parts(index, is_whole=True)
            entries.append(self._entry(index, self._whole(parts), _reason(choice, parts)))
        return {**self._head, "object": self.kind, "choices": entries, "usage": self._usage()}

    def new_events(self) -> Iterator[str]:
        """What the choices have gained since the last call."""
        for index, sent in list(self._sent.items()):
            choice = self.choices[index]
            is_whole = choice.finish_reason is not None  # read before its text, which may yet grow
            parts, old = self._parts(index, is_whole), sent or Parts()
            reasoning, content = (
                parts.reasoning[len(old.reasoning) :],
                parts.content[len(old.content) :],
            )
            frames = choice.trace.frames[self._frames_sent[index] :] if choice.trace else []
            if reasoning or content or parts.calls or frames:
                self._sent[index] = parts
                self._frames_sent[index] += len(frames)
                new = self._new(Parts(reasoning, content, parts.calls), sent is None)
                denoising = {"denoising": frames} if frames else {}
                yield self._chunk([self._entry(index, new | denoising, None)])
            if is_whole:
                last = self._new(Parts(), self._sent.pop(index) is None)
                yield self._chunk([self._entry(index, last, _reason(choice, parts))])

    def usage_event(self) -> str:
        return self._chunk([], usage=self._usage())

    @abstractmethod
    def _parts(self, index: int, is_whole: bool) -> Parts: ...

    @abstractmethod
    def _whole(self, parts: Parts) -> Table: ...

    @abstractmethod
    def _new(self, parts: Parts, is_first: bool) -> Table: ...

    def _entry(self, index: int, text: Table, reason: str | None) -> Table:
        logprobs = self.choices[index].logprobs if reason else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def _chunk(self, choices: list[Table], **more: Table) -> str:
        return event({**self._head, "object": self.chunk_kind, "choices": choices, **more})

    def _usage(self) -> Table:
        prompt = sum(c.request.given_tokens for c in self.choices if c.request.number == 0)
        new = sum(choice.new_tokens for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


class CompletionReply(Reply):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices: Sequence[Choice], echoes: Sequence[str]) -> None:
        """`echoes` holds what each choice's text begins with."""
        super().__init__(model, choices)
        self._echoes = echoes

    def _parts(self, index: int, is_whole: bool) -> Parts:
        return Parts(content=self._echoes[index] + self.choices[index].text)

    def _whole(self, parts: Parts) -> Table:
        return {"text": parts.content}

    def _new(self, parts: Parts, is_first: bool) -> Table:
        return {"text": parts.content}


class ChatReply(Reply):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, choices: Sequence[Choice], reader: AnswerReader) -> None:
        super().__init__(model, choices)
        self._reader = reader

    def _parts(self, index: int, is_whole: bool) -> Parts:
        return self._reader.parts(self.choices[index].text, is_whole)

    def _whole(self, parts: Parts) -> Table:
        content = parts.content or (None if parts.calls else "")
        more = {"reasoning_content": parts.reasoning, "tool_calls": parts.calls}
        return {"message": {"role": "assistant", "content": content, **_given(more)}}

    def _new(self, parts: Parts, is_first: bool) -> Table:
        calls = [{"index": index, **call} for index, call in enumerate(parts.calls)]
        role = "assistant" if is_first else None
        more = {"role": role, "reasoning_content": parts.reasoning, "tool_calls": calls}
        return {"delta": {"content": parts.content, **_given(more)}}


def _given(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}


def _reason(choice: Choice, parts: Parts) -> str | None:
    return "tool_calls" if parts.calls else choice.finish_reason


def event(table: Table) -> str:
    return f"data: {json.dumps(table)}\n\n"
