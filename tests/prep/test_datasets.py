"""The kinds of file that people really train on: each is read rightly, or refused by name."""

import csv
import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clanker.data.options import PrepOptions
from clanker.errors import UsageError
from clanker.prep.dataset_folder import find_splits
from clanker.prep.file_scan import FileScan
from clanker.prep.formats import json_records, read_file, text
from clanker.prep.texts import read_prompt_file
from tests.prep.test_readers import SAVINGS

ASKED = [f"What happened on day {day}, then?" for day in range(12)]
TOLD = [f'The otter said "no", and left;\non day {day}.' for day in range(12)]
PAIRS = list(zip(ASKED, TOLD, strict=True))
TALKS = [f"user: {asked}\nassistant: {told}" for asked, told in PAIRS]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        write_and_read.reading = FileScan(name, PrepOptions(**options).stored())
        return list(map(str, read_file(tmp_path / name, write_and_read.reading)))

    return write_and_read


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(rows, delimiter=",", between=""):
    buffer = io.StringIO()
    for row in rows:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row]
        csv.writer(buffer, delimiter=delimiter, lineterminator="\n" + between).writerow(cells)
    return buffer.getvalue()


def in_every_format(records):
    sink, rows = io.BytesIO(), [records[0].keys(), *(record.values() for record in records)]
    pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=5)
    yield "a.parquet", sink.getvalue()
    sink, columns = io.BytesIO(), pa.Table.from_pylist(records)
    with pa.ipc.new_stream(sink, columns.schema) as writer:
        writer.write_table(columns, 5)
    yield "a.arrow", sink.getvalue()
    yield "a.jsonl", jsonl(records).replace("\n", "\r\n\r\n").encode("utf-16")
    yield "a.json", json.dumps(records, indent=1)
    yield "wrapped.json", json.dumps({"version": "1", "data": records})
    yield "a.csv", table(rows, ";", between="\n").encode("utf-8-sig")
    yield "a.tsv", table(rows, "\t")


def turns(asked, told, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, (asked, told), strict=True)]


def parts(content):
    return [{"type": "text", "text": line} for line in content.split("\n")]


CONVERSATIONS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "beside text": lambda q, a: {"text": q + a, "prompt": q, "messages": turns(q, a)},
    "sharegpt": lambda q, a: {
        "id": "talk_1",
        "conversations": turns(q, a, ("from", "value"), ("human", "gpt")),
    },
    "capitals": lambda q, a: {"Messages": turns(q, a, ("Role", "Content"), ("User", "ASSISTANT"))},
    "text parts": lambda q, a: {"messages": turns(parts(q), parts(a))},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "two lists": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"Instruction": q, "Input": "", "Output": a, "text": q + a},
}


@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_every_kind_of_conversation_in_every_format(read, kind):
    for name, content in in_every_format([CONVERSATIONS[kind](*pair) for pair in PAIRS]):
        assert read(name, content) == TALKS, name
        assert "conversations" in read.reading.choice


def test_an_input_and_a_system_prompt_are_part_of_the_conversation(read):
    record = {"system": "Be brief.", "instruction": "Add.", "input": "1, 2", "output": "3"}
    without = [{"instruction": "Count.", "output": "1"}] * 150
    assert read("a.jsonl", jsonl([record])) == [
        "system: Be brief.\nuser: Add.\n\n1, 2\nassistant: 3"
    ]
    assert read("a.jsonl", jsonl([*without, record]))[-1] == read("a.jsonl", jsonl([record]))[0]


def test_a_file_may_mix_text_and_conversations_or_be_one_of_them(read):
    records = [{"text": "Plain words."}] * 150 + [{"messages": turns(*PAIRS[0])}]
    assert read("a.jsonl", jsonl(records))[-2:] == ["Plain words.", TALKS[0]]
    assert read("a.jsonl", jsonl(records[::-1]))[:2] == [TALKS[0], "Plain words."]
    assert read("a.json", json.dumps(records[-1], indent=1)) == TALKS[:1]
    assert read("a.jsonl", jsonl(turns(*pair) for pair in PAIRS)) == TALKS
    chosen = [{"chosen": turns(*pair), "rejected": turns("a", "b")} for pair in PAIRS]
    assert read("a.jsonl", jsonl(chosen), text_field=("chosen",)) == TALKS


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": turns("a", "b", roles=("user", "wizard"))}, "wizard"),
        ({"messages": turns([{"type": "image"}], "b")}, "image"),
        ({"messages": turns("a", None)}, "content"),
        ({"messages": "hello"}, "not a whole conversation"),
    ],
)
def test_a_bad_conversation_stops_prep_or_is_counted(read, record, words):
    content = jsonl([{"messages": turns(*PAIRS[0])}, record, {"messages": turns("a", " ")}])
    with pytest.raises(UsageError, match=f"a.jsonl, line 2: .*{words}.*--skip-bad"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, skip_bad=True) == TALKS[:1]
    assert read.reading.skipped == {"malformed records": 1, "conversations without an answer": 1}


def test_paragraphs_and_several_fields_are_joined(read):
    joined = [f"{asked}\n\n{told}" for asked, told in PAIRS]
    for name, content in in_every_format([{"question": q, "answer": a} for q, a in PAIRS]):
        assert read(name, content, text_field=("Question", "answer")) == joined, name
    for name, content in in_every_format([{"id": "x1", "story": [q, "", a]} for q, a in PAIRS]):
        assert name.endswith("sv") or read(name, content) == joined, name
    sums = '{"question": "1 + 2?", "answer": 3}'
    assert read("a.jsonl", sums, text_field=("question", "answer")) == ["1 + 2?\n\n3"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (lambda n: {"id": f"talk_{n}", "turns": [{"said": TOLD[n]}]}, "no obvious"),
        (lambda n: {"key": f"a8f3-{n}", "ids": [1, 2]}, "no obvious"),
        (lambda n: {"mood": "very good" if n % 2 else "very bad"}, "no obvious"),
        (lambda n: {"title": f"Book {n}", "review": TOLD[n]}, "'title', 'review'"),
        (lambda n: {"text": f"Book {n}", "story": TOLD[n] * 2}, "short field 'text' beside"),
        (lambda n: {"title": f"Book {n}", "parts": [{"said": TOLD[n] * 2}]}, "beside a long one"),
        (lambda n: {"role": "user", "content": TOLD[n]}, "a message in each record"),
    ],
)
def test_a_doubtful_choice_is_refused_with_a_sample_of_each_candidate(read, record, words):
    with pytest.raises(UsageError, match=words) as refusal:
        read("a.jsonl", jsonl(map(record, range(12))))
    first = next(iter(record(0).values()))
    assert repr(first) in str(refusal.value) and "--text-field" in str(refusal.value)


def test_the_only_prose_is_chosen_beside_ids_and_labels(read):
    records = [{"code": "US", "url": f"http://a/{n}", "story": told} for n, told in enumerate(TOLD)]
    for name, content in in_every_format(records):
        assert read(name, content) == TOLD, name


@pytest.mark.parametrize("between", ["", "\n"])
@pytest.mark.parametrize("place", [0, 1, 5])
def test_a_row_of_data_is_never_taken_for_the_header(read, place, between):
    rows = [("Code" if n == place else f"Book {n}", told) for n, told in enumerate(TOLD)]
    content = table([("title", "review"), *rows], between=between)
    with pytest.raises(UsageError, match="'title', 'review'"):
        read("a.csv", content)
    assert read("a.csv", content, text_field=("review",)) == TOLD


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "My notes\n\n", "0,1,2\n", "stars,title,review\n"])
def test_a_number_is_a_column_with_or_without_a_header(read, delimiter, above):
    rows = [(str(n % 4), f"Note {n}", told) for n, told in enumerate(TOLD)]
    content = above.replace(",", delimiter) + table(rows, delimiter)
    for saving, save in SAVINGS.items():
        assert read("a.csv", save(content), text_field=("3",)) == TOLD, saving
    with pytest.raises(UsageError, match="count from 1"):
        read("a.csv", content, text_field=("0",))


def test_a_missing_header_is_named(read):
    with pytest.raises(UsageError, match=r"(?s)looks like data.*'1', '2'.*The otter"):
        read("a.csv", table(("Text", told) for told in TOLD))


@pytest.mark.parametrize("header", ["id\ttext\n", ""])
@pytest.mark.parametrize("late", [0, 2000])
def test_a_tsvs_bare_quotes_are_text(read, header, late):
    texts = ["No quotes here."] * late + ['"Hi," she said.', '"It began', 'and ended"', '5" nails']
    content = header + "".join(f"{n}\t{each}\n" for n, each in enumerate(texts))
    assert read("a.tsv", content, text_field=("text" if header else "2",)) == texts


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("around", ["", " ", "\n", "\n\n"])
def test_one_file_of_many_documents(read, monkeypatch, saving, around):
    monkeypatch.setattr(text, "DOCUMENT_CHARS", 120)
    content = SAVINGS[saving]("".join(f"{told}{around}<|endoftext|>{around}" for told in TOLD))
    assert read("a.txt", content, split_on="<|endoftext|>") == TOLD
    assert read.reading.notices == []


def test_a_separator_that_is_missed_or_missing_is_noticed(read):
    content = "\n<|endoftext|>\n".join(TOLD)
    assert read("a.txt", content) == [content]
    assert "--split-on '<|endoftext|>'" in read.reading.notices[0]
    assert read("a.txt", content, split_on="</s>") == [content]
    assert "not found" in read.reading.notices[0]
    assert read("a.txt", "\r\n\r\n".join(ASKED), split_on="\\n\\n") == ASKED


@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapped_array_past_the_record_limit_is_streamed(read, monkeypatch, indent):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARS", 200)
    records = [{"text": told} for told in TOLD]
    wrapper = {"about": {"by": "me"}, "columns": ["text"], "data": records, "count": 12}
    assert read("a.json", json.dumps(wrapper, indent=indent)) == TOLD
    assert read("a.json", json.dumps({"data": TOLD}, indent=indent)) == TOLD
    refusals = [
        (json.dumps({"train": records, "test": records}), "two lists"),
        (json.dumps({"text": TOLD}), "over the limit"),
        (json.dumps({"data": records})[:-1], "not JSON"),
    ]
    for content, words in refusals:
        with pytest.raises(UsageError, match=words):
            read("a.json", content)


def archived(kind):
    sink, content = io.BytesIO(), " ".join(TOLD).encode() * 2000
    if kind == "zip":
        with zipfile.ZipFile(sink, "w") as archive:
            archive.writestr("a.txt", content)
    else:
        with tarfile.open(fileobj=sink, mode="w", format=kind) as archive:
            entry = tarfile.TarInfo("a.txt")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tar", archived(tarfile.PAX_FORMAT), "tar archive"),
        ("a.txt.gz", gzip.compress(archived(tarfile.GNU_FORMAT)), "tar archive"),
        ("a.jsonl", archived("zip"), "zip archive"),
        ("a.wet", b"WARC/1.0\r\nWARC-Type: conversion\r\n", "web archive"),
        ("a.txt", LFS_POINTER, "git lfs pull"),
        ("a.parquet", LFS_POINTER, "git lfs pull"),
        ("a.jsonl.gz", LFS_POINTER, "git lfs pull"),
        ("a.txt", b"/annex/objects/SHA256E-s12--abc.txt\n", "git annex get"),
        ("a.csv", b"<!DOCTYPE html>\n<html>Sign in</html>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_or_a_placeholder_is_named(read, name, content, words):
    with pytest.raises(UsageError, match=f"{name} is .*{words}"):
        read(name, content)


@pytest.mark.parametrize("encoding", ["iso2022_jp", "hz", "utf-7"])
def test_a_seven_bit_encoding_is_obeyed_and_unicode_files_stay_as_they_are(read, encoding):
    for saved in (encoding, "utf-8", "utf-16"):
        assert read("a.txt", "山 and 川".encode(saved), encoding=encoding) == ["山 and 川"]


def test_a_prompt_file_is_read_by_its_prompt_field(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(
        jsonl([{"id": "a", "Prompt": "Hi", "completion": "A much longer answer. " * 9}])
    )
    assert read_prompt_file(str(path)) == ["Hi"]
    assert read_prompt_file(str(path), ["id"]) == ["a"]


@pytest.mark.parametrize(
    "roles",
    [
        {
            "train": "train.jsonl",
            "validation": "Validation.jsonl",
            "test": "test.jsonl",
            "unsplit": "all.jsonl",
            "not_text": "README.md dataset_info.json",
        },
        {
            "train": "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "test": "data/test_sft-00000-of-00001.parquet",
            "not_text": "README.md",
        },
        {
            "train": "train/data-00000-of-00001.arrow",
            "test": "test/data-00000-of-00001.arrow",
            "not_text": "train/cache-0123456789abcdef.arrow",
        },
        {"train": "wiki.train.txt", "validation": "wiki.valid.txt", "test": "wiki.test.txt"},
        {"train": "train/the-test.txt", "validation": "dev/night-train.txt"},
        {"train": "books/a.txt qa/train.csv", "test": "qa/test.csv"},
        {"train": "news.jsonl", "test": "test.jsonl", "not_text": "README.md"},
        {"train": "night-train.txt the-test.txt contest.txt"},
        {"train": "README.md test.md train.md"},
        {"train": "README.md test/a.py train.py"},
    ],
)
def test_a_datasets_splits_are_told_from_files_that_only_look_like_them(roles):
    expected = {role: [Path("/d", name) for name in names.split()] for role, names in roles.items()}
    found = vars(find_splits(Path("/d"), [path for paths in expected.values() for path in paths]))
    assert {role: paths for role, paths in found.items() if paths and paths is not True} == expected


def test_a_card_is_known_by_its_header_where_nothing_else_marks_a_dataset(tmp_path):
    files = [tmp_path / "README.md", tmp_path / "poems.txt"]
    files[0].write_text("# My poems")
    assert find_splits(tmp_path, files).train == files
    files[0].write_text("---\nlicense: mit\n---\n# My poems")
    assert find_splits(tmp_path, files).train == files[1:]


def test_a_json_table_stored_by_column_is_not_one_text_of_paragraphs(read):
    assert read("a.json", json.dumps({"text": TOLD, "label": [1] * 12})) == TOLD


def test_an_option_that_does_not_apply_to_a_file_is_noticed(read):
    read("a.jsonl", jsonl([{"text": "a"}]), split_on="x")
    assert "--split-on is for plain text" in read.reading.notices[0]
    read("a.dat", jsonl([{"text": "a"}]), text_field=("text",))
    assert "--text-field does not apply" in read.reading.notices[0]
