"""Each kind of conversation teaches what its format says, however it is saved."""

import itertools
import json
import re
import shutil
from dataclasses import replace

import pytest

from clanker.data.chat_encoder import chat_encoder
from clanker.data.chat_format import CHATML
from clanker.data.folder import DataFolder
from clanker.data.options import PrepOptions
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.file_scan import FileScan, parts_left_out
from clanker.prep.formats import read_file
from clanker.prep.prepare import PrepJob, prepare
from clanker.prep.vocabulary import train_tokenizer
from tests.prep.test_datasets import in_every_format, jsonl, table
from tests.support.commands import clanker
from tests.support.runs import documents
from tests.support.templates import LLAMA3, QWEN3_5, save_tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(*pairs):
    return [{"from": who, "value": value} for who, value in pairs]


Q, A, BAD, AGAIN = (
    turn("user", "Q"),
    turn("assistant", "A"),
    turn("assistant", "X"),
    turn("user", "R"),
)
CORRECTED = "user Q|assistant X|user R|assistant [A|]"
FUNCTION = {"name": "tide", "parameters": {"maximum": 10}}
CALL = {"name": "tide", "arguments": {"Port": 1}}
CALLED = (
    'system <tools> {"type": "function", "function": {"name": "tide", "parameters": '
    '{"maximum": 10}}} </tools>|user Q|assistant [<tool_call> {"name": "tide", "arguments": '
    '{"Port": 1}} </tool_call>|]tool 2 m|assistant [A|]'
)
OPENAI_CALL = {"id": "c", "type": "function", "function": CALL | {"arguments": '{"Port": 1}'}}
# Each record, and its text with what is scored in brackets. A bar ends a turn.
KINDS = {
    "weight": ({"messages": [Q, BAD | {"weight": 0}, AGAIN, A | {"weight": 1}]}, CORRECTED),
    "loss_weight": ({"messages": [Q, BAD | {"loss_weight": 0.0}, AGAIN, A]}, CORRECTED),
    "turns in a prompt": ({"prompt": [Q, BAD, AGAIN], "completion": [A]}, CORRECTED),
    "a pair": (
        {
            "conversations": said(("human", "Q"), ("gpt", "X"), ("human", "R")),
            "chosen": said(("gpt", "A"))[0],
            "rejected": said(("gpt", "Z"))[0],
        },
        CORRECTED,
    ),
    "a pair of whole conversations": (
        {"prompt": "Q", "chosen": [Q, BAD, AGAIN, A], "rejected": [Q, BAD, AGAIN, BAD]},
        CORRECTED,
    ),
    "a pair of texts": ({"prompt": "Q", "chosen": "A", "rejected": "Z"}, "user Q|assistant [A|]"),
    "a pair beside another answer": (
        {"question": "Q", "chosen": "A", "response": "Z"},
        "user Q|assistant [A|]",
    ),
    "a loss of 0": ({"messages": [Q, BAD | {"loss": 0}, AGAIN, A]}, CORRECTED),
    "an empty answer": (
        {"messages": [Q, turn("assistant", ""), AGAIN, A]},
        CORRECTED.replace("X", ""),
    ),
    "history": (
        {"system_prompt": "S", "instruction": "R", "output": "A", "history": [["Q", "B"]]},
        "system S|user Q|assistant [B|]user R|assistant [A|]",
    ),
    "a question": (
        {"instruction": "I", "question": "Q", "context": "C", "output": "A"},
        "user I  C  Q|assistant [A|]",
    ),
    "a prompt": ({"instruction": "I", "prompt": "P", "output": "A"}, "user I  P|assistant [A|]"),
    "numbers": ({"instruction": "I", "input": 0, "output": 0.0}, "user I  0|assistant [0|]"),
    "a list": (
        {"instruction": "I", "input": [3, 1], "output": [1, 3]},
        "user I  [3, 1]|assistant [[1, 3]|]",
    ),
    "an answer in JSON": (
        {"prompt": "Q", "completion": '[{"role": "owner"}]'},
        'user Q|assistant [[{"role": "owner"}]|]',
    ),
    "parts": (
        {"messages": [turn(t["role"], [{"type": "text", "value": t["content"]}]) for t in (Q, A)]},
        "user Q|assistant [A|]",
    ),
    "developer": ({"messages": [turn("developer", "S"), Q, A]}, "system S|user Q|assistant [A|]"),
    "reasoning": (
        {"messages": [Q, A | {"reasoning_content": "T"}]},
        "user Q|assistant [<think> T </think>  A|]",
    ),
    "OpenAI's tools": (
        {
            "tools": [{"type": "function", "function": FUNCTION}],
            "messages": [
                Q,
                turn("assistant", None, tool_calls=[OPENAI_CALL]),
                turn("tool", "2 m"),
                A,
            ],
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": said(
                ("human", "Q"),
                ("function_call", json.dumps(CALL)),
                ("observation", "2 m"),
                ("gpt", "A"),
            ),
        },
        CALLED,
    ),
}


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(documents(), 300, "bpe", for_chat=True)


def shown(tokenizer, ids, scored):
    runs = itertools.groupby(zip(scored, ids, strict=True), lambda pair: pair[0])
    texts = ((flag, tokenizer.decode([id_ for _, id_ in run])) for flag, run in runs)
    text = "".join(f"[{text}]" if flag else text for flag, text in texts)
    text = re.sub(r"<\|im_end\|>(\]?)\n", r"|\1", text)
    return re.sub(r"<\|(im_start|endoftext)\|>", "", text).replace("\n", " ")


@pytest.fixture
def read(tmp_path, tokenizer):
    def taught(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        taught.scan, encoder = (
            FileScan(name, PrepOptions(**options).stored()),
            chat_encoder(CHATML, tokenizer),
        )
        found = read_file(tmp_path / name, taught.scan)
        return [shown(tokenizer, *encoder.encode(each)[0]) for each in found]

    return taught


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_teaches_the_same_in_every_format_and_letter_case(read, kind):
    record, expected = KINDS[kind]
    if kind == "numbers":
        record |= {"output": 0}  # a CSV cell is text, as it was typed
    for records in ([record] * 3, [{key.upper(): value for key, value in record.items()}] * 3):
        for name, content in in_every_format(records):
            assert read(name, content) == [expected] * 3, name
            left_out = [what.lower() for what in parts_left_out(read.scan.skipped)]
            assert ("the field 'rejected'" in left_out) == ("rejected" in record), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_that_first_appears_late_is_read_all_the_same(read, kind):
    record, expected = KINDS[kind]
    early = [{"instruction": "I", "response": "A"}] * 150
    assert read("a.jsonl", jsonl([*early, record | {"Source": "web"}]))[-1] == expected
    assert "the field 'Source'" in parts_left_out(read.scan.skipped)


@pytest.mark.parametrize("key", ["label", "weight"])
def test_records_that_are_not_to_be_learned_are_skipped_and_counted(read, key):
    values = (False, True) if key == "label" else (0, 2)
    records = [
        {"messages": [Q, each], key: value} for each, value in zip((BAD, A), values, strict=True)
    ]
    for name, content in in_every_format(records * 2):
        assert read(name, content) == ["user Q|assistant [A|]"] * 2, name
        assert read.scan.skipped["records with a false label or a weight of 0"] == 2


def test_a_label_that_may_be_a_class_is_left_out_by_name(read):
    assert len(read("a.jsonl", jsonl([{"prompt": "Q", "output": "A", "label": 0}]))) == 1
    assert "the field 'label'" in parts_left_out(read.scan.skipped)
    assert "write it as false" in read.scan.notices[0]


@pytest.mark.parametrize(
    "kind", ["weight", "a pair of whole conversations", "history", "OpenAI's tools"]
)
@pytest.mark.parametrize("gap", ["}, {", "}\n {"])
def test_a_csv_that_pandas_wrote_holds_the_same_conversations(read, kind, gap):
    record, expected = KINDS[kind]
    row = [str(value).replace("}, {", gap) for value in record.values()]
    assert read("a.csv", table([record.keys(), row, row])) == [expected] * 2


def test_results_follow_the_order_of_their_calls(read):
    calls = [CALL | {"id": id_} for id_ in "ab"]
    results = [turn("tool", f"for {id_}", tool_call_id=id_) for id_ in "ba"]
    record = {"messages": [Q, turn("assistant", "", tool_calls=calls), *results, A]}
    assert "tool for a|tool for b|" in read("a.jsonl", jsonl([record]))[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [Q, A | {"weight": "heavy"}]}, "weight 'heavy'"),
        ({"prompt": "Q", "output": "A", "history": "earlier"}, "history"),
        ({"messages": [Q, A], "tools": "[{"}, "tools are not valid JSON"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "arguments"),
        ({"system": "S", "messages": [Q, turn("wizard", "A")]}, "Message 2 "),
        ({"messages": [Q | {"tool_calls": [CALL]}, A]}, "only the assistant"),
    ],
)
def test_a_malformed_record_is_named_with_its_cause(read, record, cause):
    with pytest.raises(UsageError, match=f"line 1: .*{cause}"):
        read("a.jsonl", jsonl([record]))


def test_a_drafter_gets_prompts_unless_answers_are_kept(read):
    for record in (
        {"question": "Q", "answer": "A"},
        {"messages": [Q, A]},
        {"Prompt": "Q", "output": "A"},
    ):
        for name, content in in_every_format([record] * 3):
            assert read(name, content, prompts=True) == ["user Q|assistant "] * 3, name
            assert parts_left_out(read.scan.skipped)
            assert read(name, content, prompts=True, keep_answers=True)[0].endswith("[A|]")
    assert read("a.jsonl", jsonl([{"problem": "What is it?"}]), prompts=True) == [
        "user What is it?|assistant "
    ]


def prepared(folder, data, template, records, *flags):
    save_tokenizer(folder / "parent", (data / "tokenizer.json").read_text(), template)
    (folder / "a.jsonl").write_text(jsonl(records))
    places = ["--source", folder / "a.jsonl", "--out-dir", folder / "data"]
    return clanker("prep", *places, "--tokenizer", folder / "parent", *flags)


def test_earlier_answers_are_scored_under_a_template_that_strips_their_reasoning(data, tmp_path):
    thought = [turn("assistant", f"<think>\nT{n}\n</think>\n\nA{n}") for n in (1, 2)]
    records = [
        {"messages": [turn("user", f"Q{n}"), thought[0], AGAIN, thought[1]]} for n in range(40)
    ]
    prepared(tmp_path, data, QWEN3_5, records).ok()
    folder = DataFolder.open(tmp_path / "data")
    tokenizer = Tokenizer.load(folder.tokenizer_file)
    texts = [
        shown(tokenizer, each.tokens, each.scored)
        for each in folder.stream("train").scored_documents()
    ]
    assert texts[0].endswith("|assistant <think> [T1 </think>  A1|]")
    assert texts[1].endswith("|assistant A1|user R|assistant <think> [T2 </think>  A2|]")


def test_prep_says_what_the_template_and_the_reader_leave_out(data, tmp_path):
    records = [{"messages": [turn("user", f"Q{n}"), A]} for n in range(300)]
    records.append({"messages": [Q, A | {"reasoning_content": "T", "name": "Bo"}], "score": 5})
    summary = prepared(tmp_path, data, LLAMA3, records).ok().out.splitlines()[-1]
    assert all(words in summary for words in ("Left out", "reasoning", "'name'", "'score'"))


def test_text_that_a_template_strips_with_the_reasoning_is_named(data, tmp_path):
    answer = turn("assistant", "First.<think>T</think>A")
    records = [{"messages": [turn("user", f"Q{n}"), answer]} for n in range(60)]
    stripping = QWEN3_5.replace("inline.replace('<think>', '')", "inline.rpartition('<think>')[2]")
    assert (
        "stands before an answer's reasoning"
        in prepared(tmp_path, data, stripping, records).ok().out
    )
    shutil.rmtree(tmp_path / "data")
    closed = prepared(tmp_path, data, QWEN3_5, records, "--template-arg", "enable_thinking=False")
    closed.refused("no room", "enable_thinking=false")


def test_text_that_spells_the_markers_is_warned_of_with_the_cure(data, tmp_path):
    records = [{"text": f"<|im_start|>user\nQ{n}<|im_end|>\n"} for n in range(60)]
    assert re.search(
        "become letters.*`messages`", prepared(tmp_path, data, QWEN3_5, records).ok().err
    )


def test_a_runaway_template_stops_prep_even_under_skip_bad(data, tmp_path):
    records = [{"messages": [turn("user", f"Q{n}"), A]} for n in range(60)]
    prepared(tmp_path, data, "{{ 'a' * 10 ** 11 }}", records, "--skip-bad").refused("memory")


def test_the_last_releases_rules_still_give_its_tokens(data, tmp_path):
    """The fingerprint is that of release f3131dd, on the same file and tokenizer."""
    refused = ("tools", "parts", "JSON", "numbers", "list", "pair")
    kinds = [
        record for kind, (record, _) in KINDS.items() if not any(word in kind for word in refused)
    ]
    records = [*kinds, *(record for record, _ in KINDS.values())]
    text = "".join(jsonl(records).replace('"Q"', f'"Q{n}"') for n in range(12))
    (tmp_path / "a.jsonl").write_text(text)
    options = PrepOptions(
        (str(tmp_path / "a.jsonl"),), vocab_size=262, skip_bad=True
    ).with_defaults()
    folder = prepare(tmp_path / "data", PrepJob(replace(options, rules=2)))
    assert folder.meta.fingerprint[:16] == "7ba86ef02a952aa7"
