"""Choosing a file's layout from its first records. If in doubt, fail and list the fields."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clanker.data.messages import Conversation
from clanker.errors import UsageError
from clanker.prep.file_scan import (
    JOINER,
    TEXT_NAMES,
    FileScan,
    Records,
    excerpt,
    flattened,
    normal_name,
)
from clanker.prep.records.conversations import (
    ANSWER_NAMES,
    CHOSEN,
    MESSAGES_NAMES,
    PROMPT_NAMES,
    QUESTION,
    ConversationReader,
)
from clanker.prep.records.layout import Layout, Reader, reader_for
from clanker.prep.records.legacy_conversations import LegacyReader
from clanker.prep.records.turns import as_turns, from_cell, is_turn

SAMPLE_RECORDS = 100
_SAMPLE_CHARS = 2_000_000
_ID_NAME = re.compile(r"(.*[_. -])?(id|ids|uid|uuid|guid|url|path|hash|label|labels|category)")
_ID = re.compile(r"[!-~]{1,300}")  # one word of ASCII
_LABEL_CHARS = 40
_SHORT_CHARS = 200
_MUCH_LONGER = 3


@dataclass(frozen=True)
class _Field:
    """What the first records hold under one name."""

    name: str
    texts: list[str]  # the text within each value that has any
    is_text: bool  # strings or lists of strings, and not a structure that has some inside
    has_turns: bool

    @property
    def chars(self) -> float:
        return statistics.median(map(len, self.texts)) if self.texts else 0

    @property
    def kind(self) -> str:
        if _ID_NAME.fullmatch(normal_name(self.name)):
            return "ids or labels"
        if sum(bool(_ID.fullmatch(text)) for text in self.texts) > 0.9 * len(self.texts):
            return "ids or labels"
        repeats = len(self.texts) >= 5 * max(len(set(self.texts)), 2)
        return "labels" if repeats and self.chars < _LABEL_CHARS else "text"


def read_records(
    records: Records, scan: FileScan, names: Sequence[str] = ()
) -> Iterator[str | Conversation]:
    """The documents of a file's records. `names` are its columns, where it declares them."""
    sample, chars = [], 0
    for record, place in itertools.islice(records, SAMPLE_RECORDS):
        sample.append((record, place))
        chars += sum(map(len, _strings(record)))
        if chars > _SAMPLE_CHARS:
            break
    layout = choose_layout([record for record, _ in sample], scan, names)
    for record, place in itertools.chain(sample, records):
        yield from layout.documents(record, place, scan)


def names_the_text(names: Iterable[str], scan: FileScan) -> bool:
    """Whether these field names say, by themselves, where a record's text is."""
    found = set(map(normal_name, names))
    if asked := scan.options.text_fields:
        return found.issuperset(map(normal_name, asked))
    usual = {*TEXT_NAMES, *MESSAGES_NAMES, *(["prompt"] if scan.for_prompts else [])}
    if scan.options.reads_every_field:
        usual |= {CHOSEN, *((*PROMPT_NAMES, QUESTION) if scan.options.prompts else ())}
    return bool(found & usual or (found & set(PROMPT_NAMES) and found & set(ANSWER_NAMES)))


def choose_layout(sample: Sequence[Any], scan: FileScan, names: Sequence[str] = ()) -> Layout:
    """Also notes the choice in `scan`."""
    records = [record for record in sample if isinstance(record, dict)]
    if not records:
        scan.choice = "each record as it is"
        return Layout(scan.options.text_fields or TEXT_NAMES[:1])
    if scan.options.text_fields:
        return _asked_layout(_fields(records, names), scan)
    if scan.for_prompts:
        name = _text_field(_fields(records, names), scan)
        scan.choice = f"text in {name!r}"
        return Layout((name,))
    reader, choices, rest = _conversations(records, scan)
    if any(map(is_turn, rest)) and all(_is_bare_turn(record) for record in rest):
        problem = "has a message in each record. Put each conversation's in one list, `messages`"
        raise _refusal(problem, _fields(rest, names), scan)
    layout = Layout(TEXT_NAMES[:1], reader)
    if rest:
        layout = _text_layout((_text_field(_fields(rest, names), scan),), scan, reader)
        choices.append(scan.choice)
    scan.choice = ", and ".join(choices)
    return layout


def _conversations(
    records: list[dict[str, Any]], scan: FileScan
) -> tuple[Reader, list[str], list[dict[str, Any]]]:
    """Their reader, what it reads in words, and the records that must hold text instead."""
    if not scan.options.reads_every_field:
        legacy, rest = LegacyReader.of_sample(records)
        holds_text = len(rest) == len(records) or names_the_text(itertools.chain(*rest), scan)
        return legacy, ["conversations"] * (len(rest) < len(records)), rest if holds_text else []
    reader, read, rest = ConversationReader(), dict[str, dict[str, None]](), []
    for record in records:
        if choice := reader.choice(record, scan):
            read.setdefault(choice[0], {}).update(dict.fromkeys(choice[1]))
        else:
            rest.append(record)
    if read and not any(normal_name(name) in TEXT_NAMES for name in itertools.chain(*rest)):
        rest = []
    return reader, [f"{words} {_listed(list(used))}" for words, used in read.items()], rest


def refuse_fields(problem: str, records: Sequence[dict[str, Any]], scan: FileScan) -> UsageError:
    return _refusal(problem, _fields(records, ()), scan)


def _asked_layout(fields: list[_Field], scan: FileScan) -> Layout:
    chosen = []
    for asked in scan.options.text_fields:
        matches = [field for field in fields if field.name == asked]
        matches += [field for field in fields if normal_name(field.name) == normal_name(asked)]
        if not matches and asked.isdecimal() and 1 <= int(asked) <= len(fields):
            matches = [fields[int(asked) - 1]]
        if not matches:
            counting = " (columns count from 1)" if asked.isdecimal() else ""
            raise _refusal(f"has no field {asked!r}{counting}", fields, scan)
        chosen.append(matches[0])
    names = tuple(field.name for field in chosen)
    if len(chosen) == 1 and chosen[0].has_turns and not scan.for_prompts:
        scan.choice = f"conversations in {names[0]!r}"
        return Layout(names, reader_for(scan, names[0]))
    return _text_layout(names, scan, None)


def _text_layout(names: tuple[str, ...], scan: FileScan, reader: Reader | None) -> Layout:
    """For a drafter, one field that has no usual name for text holds prompts."""
    if scan.options.drops_answers and len(names) == 1 and normal_name(names[0]) not in TEXT_NAMES:
        scan.choice = f"prompts in {names[0]!r}"
        return Layout(names, ConversationReader(names[0]))
    scan.choice = f"text in {_listed(names)}"
    return Layout(names, reader)


def _is_bare_turn(record: dict[str, Any]) -> bool:
    return set(map(normal_name, record)) in ({"role", "content"}, {"from", "value"})


def _text_field(fields: list[_Field], scan: FileScan) -> str:
    """`text`, else the one field of prose with a usual name, else the only field of prose."""
    by_name = {normal_name(field.name): field for field in reversed(fields)}
    by_name |= {field.name: field for field in fields}
    if scan.for_prompts and "prompt" in by_name:
        return by_name["prompt"].name
    texts = [field for field in fields if field.is_text]
    prose = [field for field in texts if field.kind == "text"]
    named = [by_name["text"]] if "text" in by_name else []
    usual = [field for field in prose if normal_name(field.name) in TEXT_NAMES]
    candidates = named or usual or prose or (texts if scan.for_prompts else [])
    if len(candidates) != 1:
        raise _refusal("has no obvious text field", fields, scan)
    chosen = candidates[0]
    longest = max((f for f in fields if f.kind == "text"), key=lambda f: f.chars, default=chosen)
    much_longer = longest.chars > max(_MUCH_LONGER * chosen.chars, _LABEL_CHARS)
    if much_longer and chosen.chars < _SHORT_CHARS and not scan.for_prompts:
        problem = f"has a short field {chosen.name!r} beside a long one, {longest.name!r}"
        raise _refusal(problem, fields, scan)
    return chosen.name


def _fields(records: Sequence[dict[str, Any]], names: Sequence[str]) -> list[_Field]:
    values: dict[str, list[Any]] = {name: [] for name in names}
    for record in records:
        for name, value in flattened(record).items():
            if not isinstance(value, dict):
                values.setdefault(name, []).append(value)
    fields = []
    for name, held in values.items():
        texts = [text for value in held if (text := JOINER.join(_strings(value))).strip()]
        items = [item for value in held for item in (value if isinstance(value, list) else [value])]
        is_text = bool(texts) and any(isinstance(item, str) for item in items)
        fields.append(
            _Field(name, texts, is_text, any(as_turns(from_cell(value)) for value in held))
        )
    return fields


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _refusal(problem: str, fields: list[_Field], scan: FileScan) -> UsageError:
    shown = ([field for field in fields if field.texts] or fields)[:20]
    lines = [
        f"{scan.name} {problem}. "
        f"Candidates for --text-field: {', '.join(repr(field.name[:40]) for field in shown)}."
    ]
    for field in shown:
        if field.texts:
            kind = field.kind if field.is_text else "a structure"
            about = f"{kind}, typically {field.chars:,.0f} characters"
            lines.append(f"  {field.name[:40]} ({about}): {excerpt(field.texts[0])}")
    if len(shown) > 1:
        lines.append("Repeat --text-field to join several.")
        if not scan.for_prompts:
            lines.append(
                "That is plain text, all of it scored. For conversations, name the fields `prompt` "
                "and `completion`, or give `messages` of `role` and `content`."
            )
    return UsageError("\n".join(lines))


def _listed(names: Sequence[str]) -> str:
    return " + ".join(map(repr, names))
