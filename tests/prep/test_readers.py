import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.compression import zstd

from clanker.data.stored_options import CURRENT_RULES, StoredOptions
from clanker.errors import UsageError
from clanker.prep.file_scan import MAX_RECORD_CHARS, FileScan
from clanker.prep.formats import json_records, read_file, text

TEXTS = ["One, two; three.", "NA", 'She said "Բարեւ"\nand left.', "你好\t😀", "null", " café "]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstd.compress,
}


def delimited(texts, delimiter=",", header=("id", "text"), above="", between=""):
    buffer = io.StringIO(above)
    buffer.seek(len(above))
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    for row in [header, *([number, each][-len(header) :] for number, each in enumerate(texts))]:
        writer.writerow(row)
        buffer.write(between)
    return buffer.getvalue()


def lines(texts, wrap=lambda each: {"id": "x", "text": each}, between="\n"):
    return between.join(json.dumps(wrap(each), ensure_ascii=False) for each in texts) + "\n"


def columnar(kind, texts):
    table, sink = pa.table({"id": ["x"] * len(texts), "Text": texts}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=2)
    else:
        with getattr(pa.ipc, kind)(sink, table.schema) as writer:
            writer.write_table(table, 2)
    return sink.getvalue()


FORMS = {
    "plain.csv": delimited,
    "tabs.tsv": lambda texts: delimited(texts, "\t"),
    "semicolons.csv": lambda texts: delimited(texts, ";"),
    "hint.csv": lambda texts: delimited(texts, ";", above="sep=;\n"),
    "title.csv": lambda texts: delimited(texts, above="My corpus, by me\n,\n\n"),
    "blank-rows.csv": lambda texts: delimited(texts, between="\n,\n"),
    "capitals.CSV": lambda texts: delimited(texts, header=("ID", " Text ")),
    "one-column.csv": lambda texts: delimited(texts, header=("text",)),
    "plain.jsonl": lines,
    "blank-rows.jsonl": lambda texts: lines(texts, between="\n\n  \n"),
    "capitals.jsonl": lambda texts: lines(texts, lambda each: {"id": "x", "Text": each}),
    "only-string.jsonl": lambda texts: lines(texts, lambda each: {"id": 1, "story": each}),
    "nested.jsonl": lambda texts: lines(texts, lambda each: {"id": 1, "page": {"words": each}}),
    "strings.ndjson": lambda texts: lines(texts, str),
    "lines.json": lines,
    "array.json": lambda texts: json.dumps([{"text": each} for each in texts]),
    "array.jsonl": lambda texts: json.dumps([{"text": each} for each in texts], indent=1),
    "strings.json": lambda texts: json.dumps(texts, indent=2),
    "wrapped.json": lambda texts: json.dumps(
        {"name": "x", "data": [{"text": each} for each in texts]}
    ),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "utf-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda content: codecs.BOM_UTF16_BE + content.encode("utf-16-be"),
    "utf-16-unmarked": lambda content: content.encode("utf-16-le"),
    "utf-32": lambda content: content.encode("utf-32"),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        write_and_read.reading = FileScan(name, StoredOptions(**{"rules": CURRENT_RULES} | options))
        return list(read_file(tmp_path / name, write_and_read.reading))

    return write_and_read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_however_saved_gives_the_clean_texts(read, name):
    for saving, save in SAVINGS.items():
        assert read(name, save(FORMS[name](TEXTS))) == TEXTS, saving


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", ["a.txt", "a.md", "README"])
def test_a_text_file_is_one_document(read, name, saving):
    assert read(name, SAVINGS[saving]("\n\n".join(TEXTS))) == ["\n\n".join(TEXTS)]


@pytest.mark.parametrize("suffix", PACKERS)
def test_every_compression_of_every_kind(read, suffix):
    files = {"a.csv": delimited(TEXTS).encode("utf-16"), "a.jsonl": lines(TEXTS).encode()}
    files |= {"a.parquet": columnar("parquet", TEXTS), "a.arrow": columnar("new_stream", TEXTS)}
    for name, content in (files | {"a.feather": columnar("new_file", TEXTS)}).items():
        assert read(name + suffix, PACKERS[suffix](content)) == TEXTS


@pytest.mark.parametrize("suffix", list(PACKERS)[1:])
def test_joined_archives_are_read_whole_and_a_cut_one_is_refused(read, suffix):
    packed = PACKERS[suffix](lines(TEXTS).encode())
    assert read(f"a.jsonl{suffix}", packed * 2) == TEXTS * 2
    with pytest.raises(UsageError, match=f"a.jsonl{suffix} cannot be read"):
        read(f"a.jsonl{suffix}", packed + packed[:-9])


@pytest.mark.parametrize("seed", range(30))
def test_random_texts_round_trip(read, monkeypatch, seed):
    monkeypatch.setattr(json_records, "_BLOCK_CHARS", 7)
    monkeypatch.setattr(text, "DOCUMENT_CHARS", 40)
    rng, alphabet = random.Random(seed), "ab ,;\t|\"'\\\n{}[]:é你😀\u2028\x85"
    texts = [
        "x" + "".join(rng.choices(alphabet, k=rng.randrange(60))) + "y"
        for _ in range(rng.randint(2, 20))
    ]
    for name in rng.sample(sorted(FORMS), 6):
        suffix, save = (
            rng.choice(list(PACKERS)),
            rng.choice([SAVINGS[s] for s in SAVINGS if "unmarked" not in s]),
        )
        assert read(name + suffix, PACKERS[suffix](save(FORMS[name](texts)))) == texts, name
    pieces = read("a.txt", "".join(texts))
    assert ("".join(pieces), max(map(len, pieces)) <= 40) == ("".join(texts), True)


def test_a_space_after_each_separator_is_no_part_of_the_text(read):
    assert read("a.csv", 'id, text\n1, NA\n2, "a, b"\n') == ["NA", "a, b"]


def test_a_very_long_cell(read):
    assert read("a.csv", delimited(["word, " * 500_000])) == ["word, " * 500_000]


def test_an_ambiguous_encoding_is_asked_for_and_leaves_unicode_files_alone(read):
    with pytest.raises(UsageError, match=r"a\.txt .*--encoding"):
        read("a.txt", "café au lait".encode("cp1252"))
    for encoding in ("cp1252", "utf-8", "utf-16"):
        assert read("a.txt", "café".encode(encoding), encoding="cp1252") == ["café"]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n{"text": "b"}\n', 3),
        ("a.jsonl", '{"text": "a"}\n{"other": "x"}\n{"text": "b"}\n', 2),
        ("a.jsonl", '{"id": "x"}\n{"id": "y", "text": "a"}\n{"text": "b"}\n', 1),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n{"text": "b"}\n', 2),
        ("a.json", '[{"text": "a"},\n\n{"text": [1]},\n{"text": "b"}]', 3),
        ("a.csv", "Title\nid,text\n1,a\n2,x,y\n3,b\n", 4),
        ("a.csv", 'id,text\n1,a\n2,"x"y\n3,b\n', 3),
    ],
)
def test_a_malformed_record_stops_prep_or_is_counted(read, name, content, line):
    with pytest.raises(UsageError, match=f"{name}, line {line}: .*--skip-bad"):
        read(name, content)
    assert read(name, content, skip_bad=True) == ["a", "b"]
    assert read.reading.skipped["malformed records"] == 1


def test_a_cut_off_array_is_never_taken_for_whole(read):
    with pytest.raises(UsageError, match="line 2"):
        read("a.json", '[{"text": "a"},\n{"text": "b"}', skip_bad=True)


def test_empty_records_and_half_characters_are_counted(read):
    assert read("a.jsonl", '{"text": null}\n{"text": " "}\n{"text": "a\\ud83d"}\n') == ["a\ufffd"]
    assert sorted(read.reading.skipped.values()) == [1, 2]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"question": "q", "answer": "a"}'), ("a.csv", "Title\nquestion;answer\nq;a\n")],
)
def test_candidates_are_listed_when_no_field_is_obvious(read, name, content):
    with pytest.raises(UsageError, match="--text-field: 'question', 'answer'"):
        read(name, content)
    assert read(name, content, text_field="Answer") == ["a"]
    with pytest.raises(UsageError, match="no field 'body'"):
        read(name, content, text_field="body")


@pytest.mark.parametrize(
    ("name", "head"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'text\n"')]
)
@pytest.mark.parametrize("unit", [b"a" * 1024, b"a" * 1023 + b"\n"])
def test_an_endless_record_is_refused_inside_a_compressed_file(read, name, head, unit):
    megabyte = zstd.compress(unit * 1024)
    bomb = zstd.compress(head.encode()) + megabyte * 20_000
    words = "not JSON" if name == "a.jsonl" and b"\n" in unit else f"{MAX_RECORD_CHARS:,}"
    with pytest.raises(UsageError, match=words):
        read(f"{name}.zst", bomb)


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_deep_nesting_is_refused(read, name, depth):
    with pytest.raises(UsageError, match="100 levels"):
        read(name, '{"text": "a", "x": ' + "[" * depth + "]" * depth + "}")


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.parquet", "a.arrow"])
def test_a_file_that_is_something_else_is_named(read, name):
    with pytest.raises(UsageError, match=name):
        read(name, b"PK\x03\x04" + bytes(range(256)))


def test_the_signature_decides_the_compression_whatever_the_name(read):
    pzstd_frame = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"
    assert read("a.txt.gz", "BZh is text") == ["BZh is text"]
    assert read("a.txt", pzstd_frame + zstd.compress(b"words")) == ["words"]


def test_json_as_python_writes_it_is_read(read):
    assert read("a.json", '[{"text": "a\tb", "score": NaN}]') == ["a\tb"]
