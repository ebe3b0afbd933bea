"""A request's choices in OpenAI's form: whole, or as a stream of server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from clanker.serialization.tables import Table
from clanker.serving.scheduler import Choice


class CompletionReply:
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices: Sequence[Choice], echoes: Sequence[str]) -> None:
        """`echoes` holds what each choice's text begins with."""
        self.choices, self._echoes = choices, echoes
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[int, int | None] = dict.fromkeys(range(len(choices)))  # characters

    @property
    def is_finished(self) -> bool:
        for choice in self.choices:
            if choice.error is not None:
                raise choice.error
        return all(choice.finish_reason is not None for choice in self.choices)

    def whole(self) -> Table:
        choices = [
            self._entry(index, self._whole_text(echo + choice.text), choice.finish_reason)
            for index, (choice, echo) in enumerate(zip(self.choices, self._echoes, strict=True))
        ]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    def new_events(self) -> Iterator[str]:
        """What the choices have gained since the last call."""
        for index, sent in list(self._sent.items()):
            choice = self.choices[index]
            reason, text = choice.finish_reason, self._echoes[index] + choice.text  # in this order
            if new_text := text[sent:]:
                self._sent[index] = len(text)
                yield self._chunk(
                    [self._entry(index, self._new_text(new_text, sent is None), None)]
                )
            if reason is not None:
                part = self._new_text("", self._sent.pop(index) is None)
                yield self._chunk([self._entry(index, part, reason)])

    def usage_event(self) -> str:
        return self._chunk([], usage=self._usage())

    def _whole_text(self, text: str) -> Table:
        return {"text": text}

    def _new_text(self, text: str, is_first: bool) -> Table:
        return {"text": text}

    def _entry(self, index: int, text: Table, reason: str | None) -> Table:
        logprobs = self.choices[index].logprobs
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def _chunk(self, choices: list[Table], **more: Table) -> str:
        return event({**self._head, "object": self.chunk_kind, "choices": choices, **more})

    def _usage(self) -> Table:
        prompt = sum(c.request.given_tokens for c in self.choices if c.request.number == 0)
        new = sum(choice.new_tokens for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


class ChatReply(CompletionReply):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> Table:
        return {"message": {"role": "assistant", "content": text}}

    def _new_text(self, text: str, is_first: bool) -> Table:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def event(table: Table) -> str:
    return f"data: {json.dumps(table)}\n\n"
