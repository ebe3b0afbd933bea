"""The conversation in a record, whichever fields hold it.

Each record is judged alone, so a field may first appear anywhere in a file. Every field is used,
or is named as left out.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from clanker.data.messages import REASONING_KEYS, Conversation, Message, checked_tools, is_learned
from clanker.data.template_arguments import template_arguments
from clanker.errors import UsageError
from clanker.prep.file_scan import JOINER, MAX_RECORD_CHARS, FileScan, is_blank, normal_name
from clanker.prep.records import turns as reading
from clanker.prep.records.turns import as_turns, as_whole_turns, from_cell, is_answer

MESSAGES_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("instruction", "prompt")
INPUT_NAMES = ("input", "context")  # what an instruction is about
ANSWER_NAMES = ("completion", "output", "response")
QUESTION, CHOSEN = "question", "chosen"
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_TOOLS_NAMES = ("tools", "functions")
_CLASS_NOTICE = (
    "A `label` of 0 may be a class, so its answer is learned. If it marks a bad answer, write it "
    "as false, or name the field `weight`."
)
_NOTHING = Conversation(())
_ARGUMENTS = "chat_template_kwargs"
_CORE_NAMES = frozenset((*MESSAGES_NAMES, *PROMPT_NAMES, *ANSWER_NAMES, QUESTION, CHOSEN))
KNOWN_NAMES = _CORE_NAMES.union(
    (*INPUT_NAMES, *_SYSTEM_NAMES, *_TOOLS_NAMES, *reading.WEIGHT_NAMES, *reading.LABEL_NAMES),
    ("answer", "history", "rejected", _ARGUMENTS, REASONING_KEYS[0]),
)


@lru_cache(maxsize=64)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    return {normal_name(name): name for name in reversed(names)}


class _Fields:
    """A record's values by their names in lower case, and the names of those that were used."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._record, self.spelling = record, _spellings(tuple(record))
        self.used: list[str] = []

    def get(self, name: str) -> Any:
        """None for one that is absent or blank."""
        value = self._record.get(self.spelling.get(name, name))
        return None if is_blank(value) else value

    def use(self, name: str) -> Any:
        if (value := self.get(name)) is not None:
            self.used.append(self.spelling[name])
        return value

    def first(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)


@dataclass(frozen=True)
class ConversationReader:
    """`asked` is the field that --text-field names: the turns or, for a drafter, the prompt."""

    asked: str | None = None

    def reads(self, name: str) -> bool:
        return name == self.asked or normal_name(name) in KNOWN_NAMES

    def choice(self, record: dict[str, Any], scan: FileScan) -> tuple[str, list[str]] | None:
        """What its conversation is read from, in words, and the fields that go into it."""
        fields = _Fields(record)
        try:
            if self._turns(fields, scan) is None:
                return None
        except UsageError:
            pass  # it is reported with its place, when the record is read
        noun = "prompts" if scan.options.drops_answers else "conversations"
        if fields.used and _as_turns(record[fields.used[0]]) and len(fields.used) == 1:
            return f"{noun} in", fields.used
        return f"{noun} from", fields.used

    def documents(
        self, record: dict[str, Any], place: str, scan: FileScan
    ) -> list[Conversation] | None:
        """None if it holds no conversation. One that is skipped is counted."""
        if not self.asked and _CORE_NAMES.isdisjoint(_spellings(tuple(record))):
            return None
        fields = _Fields(record)
        try:
            if (turns := self._turns(fields, scan)) is None:
                return None
            system = _system_turns(fields, turns)
            tools = checked_tools(from_cell(fields.use(fields.first(_TOOLS_NAMES) or "")))
            arguments = _arguments(fields)
            is_wanted = _is_wanted(fields, scan)
        except UsageError as error:
            scan.bad(place, str(error))
            return []
        scan.leave_out_fields(record, fields.used)
        if not is_wanted and not scan.options.drops_answers:
            scan.skipped["records with a false label or a weight of 0"] += 1
            return []
        return list(self.of_turns(turns, place, scan, Conversation(system, "", tools, arguments)))

    def of_turns(
        self, turns: list[Any], place: str, scan: FileScan, beside: Conversation = _NOTHING
    ) -> Iterator[Conversation]:
        """Yield the conversation if it has an answer to learn, or is a prompt for a drafter."""
        try:
            first = 1 - len(beside.messages)  # so that a message has its number in the file
            messages = reading.standard_messages([*beside.messages, *turns], scan, first)
        except UsageError as error:
            scan.bad(place, str(error))
            return
        has_empty = False
        for message in messages:
            message["content"] = scan.whole_characters(message["content"])
            if is_learned(message) and _is_empty(message):
                message["weight"], has_empty = 0, True
        has_answer = any(map(is_learned, messages)) and not scan.options.drops_answers
        if has_answer and has_empty:
            scan.leave_out("empty answers, which are not scored")
        if not has_answer and scan.options.prompts:
            while messages and messages[-1]["role"] not in ("user", "tool"):
                if messages.pop()["role"] == "assistant":
                    scan.leave_out("each last answer, which the parent writes anew")
        if not has_answer and not (scan.options.prompts and any(m["content"] for m in messages)):
            kind = "a prompt" if scan.options.prompts else "an answer"
            scan.skipped[f"conversations without {kind}"] += 1
            return
        found = replace(
            beside,
            messages=tuple(messages),
            where=f"{scan.name}, {place}",
            is_prompt=not has_answer,
            details=_details(messages, beside),
        )
        if len(found) > MAX_RECORD_CHARS:
            raise scan.too_large(place)
        yield found

    def is_unanswered(self, record: dict[str, Any]) -> bool:
        """Whether it is a prompt whose answer was left blank."""
        fields = _Fields(record)
        has_place = not fields.spelling.keys().isdisjoint((*ANSWER_NAMES, CHOSEN))
        return has_place and fields.first(PROMPT_NAMES) is not None

    def _turns(self, fields: _Fields, scan: FileScan) -> list[Any] | None:
        asked = [normal_name(self.asked)] if self.asked else None
        held = next((name for name in asked or MESSAGES_NAMES if _as_turns(fields.get(name))), None)
        if held:
            turns = list(_as_turns(fields.use(held)) or ())
            if is_answer(turns[-1]) and fields.get(CHOSEN) is None:
                return _history(fields) + turns
            if is_answer(turns[-1]):
                turns.pop()
                scan.leave_out(f"each last answer, where the record has a {CHOSEN!r} one")
        elif asked:
            text = fields.use(asked[0])
            return None if text is None else [{"role": "user", "content": _text(text)}]
        names = (CHOSEN, *ANSWER_NAMES, *(["answer"] if scan.options.prompts else []))
        answer = fields.first(names)
        answered = as_whole_turns(fields.get(answer or "")) or []
        asks = fields.first((*PROMPT_NAMES, QUESTION, *(INPUT_NAMES if answer == CHOSEN else ())))
        is_exchange = (asks and (answer or scan.options.prompts)) or (
            answer == CHOSEN and len(answered) > 1
        )
        if not held and not is_exchange:
            is_blank_prompt = not fields.spelling.keys().isdisjoint(PROMPT_NAMES)
            if not (answer and is_blank_prompt and fields.first(INPUT_NAMES)):
                return None
        prompt, history = turns if held else _prompt_turns(fields), _history(fields)
        if answer is None or (scan.options.drops_answers and prompt):
            return history + prompt
        return _exchange(fields, history, prompt, answer)


def _as_turns(value: object) -> list[Any] | None:
    return as_turns(from_cell(value))


def _prompt_turns(fields: _Fields) -> list[Any]:
    """A `prompt` of turns, and then one turn with the texts that ask something."""
    turns, texts = [], []
    for name in (*PROMPT_NAMES, *reversed(INPUT_NAMES), QUESTION):
        if (value := fields.use(name)) is None:
            continue
        if name in PROMPT_NAMES and (found := as_whole_turns(value)):
            turns += found
        elif (text := _text(value)) not in texts:
            texts.append(text)
    return turns + ([{"role": "user", "content": JOINER.join(texts)}] if texts else [])


def _exchange(fields: _Fields, history: list[Any], prompt: list[Any], name: str) -> list[Any]:
    """Only the answer is scored, and a `history` unless the answer is one of a pair."""
    value = fields.use(name)
    answer = as_whole_turns(value)
    if answer is None or not is_answer(answer[-1]):
        text = value if isinstance(value, str) else _json(value)
        answer = [{"role": "assistant", "content": text}]
    if reasoning := fields.use(REASONING_KEYS[0]):
        answer = [*answer[:-1], answer[-1] | {REASONING_KEYS[0]: _text(reasoning)}]
    said = [reading.standard_keys(turn).get("content") for turn in answer[:-1]]
    if all(isinstance(t, dict) and reading.standard_keys(t).get("content") in said for t in prompt):
        first = len(prompt) if len(prompt) > 1 else 0  # the answer's turns repeat the prompt
        prompt, answer = answer[:first], answer[first:]
    if name == CHOSEN:  # what it shares with `rejected` is its prompt
        other = as_whole_turns(fields.get("rejected")) or []
        pairs = zip(answer[:-1], other, strict=False)
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(other[: len(said)]))
        history, prompt, answer = [], history + prompt + answer[:shared], answer[shared:]
    unscored = [turn | {"loss_weight": 0} if is_answer(turn) else turn for turn in prompt]
    return history + unscored + answer


def _history(fields: _Fields) -> list[Any]:
    """Turns, or pairs of a question and its answer."""
    history = from_cell(fields.use("history")) or []
    if turns := as_turns(history):
        return turns
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise UsageError("The history must be a list of turns, or of questions with their answers.")
    return [
        {"role": role, "content": _text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _system_turns(fields: _Fields, turns: list[Any]) -> tuple[Message, ...]:
    texts = [_text(value) for name in _SYSTEM_NAMES if (value := fields.use(name)) is not None]
    first = turns[0].values() if turns and isinstance(turns[0], dict) else ()
    text = JOINER.join(text for text in dict.fromkeys(texts) if text not in first)
    return ({"role": "system", "content": text},) if text else ()


def _arguments(fields: _Fields) -> dict[str, Any] | None:
    given = from_cell(fields.use(_ARGUMENTS)) or {}
    if not isinstance(given, dict):
        raise UsageError(f"{_ARGUMENTS} must be an object.")
    return template_arguments({k: v for k, v in given.items() if not is_blank(v)}) or None


def _is_wanted(fields: _Fields, scan: FileScan) -> bool:
    """A `label` that is not true or false may be a class, and is left out."""
    labels = [n for n in reading.LABEL_NAMES if reading.as_switch(fields.get(n)) is not None]
    if not labels and fields.get("label") in (0, "0") and _CLASS_NOTICE not in scan.notices:
        scan.notices.append(_CLASS_NOTICE)
        scan.leave_out("labels of 0 and 1: write false for an answer that is not to be learned")
    weights = [name for name in reading.WEIGHT_NAMES if fields.get(name) is not None]
    return all([reading.as_weight(fields.use(name), scan) for name in labels + weights])  # noqa: C419


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def _details(messages: Sequence[Message], beside: Conversation) -> str:
    keys = (REASONING_KEYS[0], "tool_calls")
    found = [message[key] for message in messages for key in keys if key in message]
    return json.dumps([*found, *beside.tools]) if found or beside.tools else ""


def _text(value: object) -> str:
    """A list of strings is paragraphs."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return JOINER.join(value)
    return value if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    """A table's column of numbers may hold 4 as 4.0."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return f"{value:.0f}" if is_whole else json.dumps(value, ensure_ascii=False, default=str)
