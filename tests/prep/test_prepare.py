import itertools
import json
import shutil
import signal

import numpy as np
import pytest
import tokenizers

from clanker.data.folder import DataFolder
from clanker.data.tokenizer import Tokenizer
from clanker.prep import encoder
from clanker.prep.vocabulary import adopt_tokenizer
from tests.support.commands import KILL, before_call, clanker
from tests.support.runs import documents, flip_a_byte, write_jsonl

SMALL_SHARDS = (
    "import clanker.prep.shard_writer as p; p.BATCH_CHARS = 2000; p.SHARD_TOKENS = 4000\n"
)
ADD_SHARD = "clanker.prep.workspace:Workspace.add_shard"


@pytest.fixture
def prep(tmp_path):
    def run(*flags, out="data", hook="", vocab=("--vocab-size", 300), env=None):
        arguments = ["prep", "--out-dir", out, *vocab, *flags]
        return clanker(*arguments, cwd=tmp_path, hook=SMALL_SHARDS + hook, env=env)

    return run


def texts_of(folder):
    lines = clanker("inspect", folder, "--json").json_lines()
    return [
        [line["text"] for line in lines if line["split"] == split] for split in ("train", "val")
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def meta(folder):
    return DataFolder.open(folder).meta


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_every_document_comes_back_and_text_stays_text(prep, tmp_path, kind):
    odd = ["Բարեւ աշխարհ", "你好，世界", "😀👩‍👩‍👧", "a <|mask|> b <|endoftext|>", "  \tx\x00\r\n"]
    write_jsonl(tmp_path / "a.jsonl", texts := documents() + odd)
    assert "305 documents" in prep("--source", "a.jsonl", "--tokenizer-kind", kind).ok().out
    train, val = texts_of(tmp_path / "data")
    assert val and train == [text for text in texts if text not in val]
    folder = DataFolder.open(tmp_path / "data")
    for tokens in folder.stream("train").documents():
        assert tokens[-1] == folder.meta.eot_id
        assert not {folder.meta.eot_id, folder.meta.mask_id} & set(tokens[:-1].tolist())
    table = json.loads((tmp_path / "data/meta.json").read_text())
    assert (table["format"], table["vocab_size"], table["documents"]) == (1, 300, 305)
    prep("--source", "a.jsonl", "--tokenizer-kind", kind, "--workers", 1, out="again").ok()
    assert contents(tmp_path / "again") == contents(tmp_path / "data")


def test_the_same_bytes_after_a_kill_at_any_shard_and_with_any_workers(prep, corpus, tmp_path):
    flags = [
        "--source",
        corpus,
        "--source",
        write_jsonl(tmp_path / "b.jsonl", ["", *documents(80, 1)]),
    ]
    prep(*flags, "--workers", 1, out="whole").ok()
    assert len(meta(tmp_path / "whole").shards) > 5
    save = "clanker.prep.workspace:Workspace.save"
    kills = itertools.cycle([(ADD_SHARD, 1), (save, 2), (save, 3), (ADD_SHARD, 2)])
    for attempt, (target, call) in enumerate(kills):
        code = prep(
            *flags,
            "--workers",
            1 + attempt % 3,
            hook=before_call(target, f"if calls == {call}: {KILL}"),
        ).code
        assert code in (0, -signal.SIGKILL) and attempt < 30
        if code == 0:
            break
    assert attempt > 5
    assert contents(tmp_path / "data") == contents(tmp_path / "whole")


def test_a_finished_folder_is_left_alone_and_never_reused_for_other_options(prep, corpus, tmp_path):
    text = shutil.copy(corpus, tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.txt").write_text("mine")
    prep("--source", text).ok()
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").iterdir()}
    prep("--source", text).ok()
    prep("--source", text, "--vocab-size", 310).refused("--vocab-size was 300, and is 310")
    write_jsonl(tmp_path / corpus.name, documents(seed=5))
    prep("--source", text).refused("changed")
    (tmp_path / corpus.name).unlink()
    prep("--source", text).ok()
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "data").iterdir()}


@pytest.mark.parametrize("name", ["tokenizer.json", "meta.json"])
def test_a_file_of_the_users_is_never_replaced(prep, corpus, tmp_path, name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text("{}")
    prep("--source", corpus).refused(name)
    assert (tmp_path / "data" / name).read_text() == "{}"


def test_a_damaged_folder_is_made_again(prep, corpus, tmp_path):
    prep("--source", corpus).ok()
    before = contents(tmp_path / "data")
    flip_a_byte(tmp_path / "data/train-00001.safetensors")
    prep("--source", corpus).ok()
    assert contents(tmp_path / "data") == before


def test_a_larger_scale_reuses_the_tokenizer_and_finished_shards(prep, corpus, tmp_path):
    prep("--source", corpus, "--scale", 12e-6, out="root/small").ok()
    assert 11_000 < meta(tmp_path / "root/small").train_tokens <= 12_000
    before = contents(tmp_path / "root/small")
    result = prep("--source", corpus, "--scale", 20e-6, out="root/large").ok()
    assert "Reusing" in result.err and "Training" not in result.err
    prep("--source", corpus, "--scale", 20e-6, out="fresh").ok()
    assert contents(tmp_path / "root/large") == contents(tmp_path / "fresh")
    assert contents(tmp_path / "root/small") == before


def test_duplicates_never_fall_in_both_splits(prep, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", documents() * 3)
    assert "copies of validation documents" in prep("--source", "a.jsonl").ok().out
    write_jsonl(tmp_path / "val.jsonl", documents()[:10])
    prep("--source", "a.jsonl", "--val-source", "val.jsonl", out="given").ok()
    for name in ("data", "given"):
        train, val = texts_of(tmp_path / name)
        assert not set(train) & set(val)
        assert len(train) == 900 - 3 * len(val)
    assert val == documents()[:10]


def test_one_file_gives_both_splits(prep, tmp_path):
    (tmp_path / "book.txt").write_text(book := "\n\n".join(documents()))
    prep("--source", "book.txt").ok()
    (before, after), (val,) = texts_of(tmp_path / "data")
    assert before + val + after == book
    assert 0.04 < len(val) / len(book) < 0.07


@pytest.mark.parametrize("content", ["", "Hi.", "A few words, but far too few to train on."])
def test_a_corpus_too_small_says_so(prep, tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    prep("--source", "a.txt").refused("too ")
    assert not (tmp_path / "data/meta.json").exists()


def test_sources_mix_by_weight(prep, corpus, tmp_path):
    write_jsonl(tmp_path / "b.jsonl", [text.upper() for text in documents()])
    sources = ["--source", corpus, "--source", "b.jsonl"]
    assert "ran out" in prep(*sources, "--weight", 3, "--weight", 1).ok().err
    assert meta(tmp_path / "data").summary["source_shares"] == pytest.approx([0.75, 0.25], abs=0.01)
    prep(*sources, "--weight", 3, out="bad").refused("for each --source")


def test_folders_and_globs(prep, tmp_path):
    folder = tmp_path / "my [texts] $HOME"
    for number, text in enumerate(documents(60)):
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 3) / f"{number}.{'py' if number < 20 else 'txt'}").write_text(text)
    (folder / ".hidden.txt").write_text("no")
    assert "files of other kinds (20)" in prep("--source", folder, out=folder / "data").ok().out
    prep("--source", folder, out=folder / "data").ok()
    clanker("prep", "--out-dir", tmp_path / "code", "--source", "**/*.py", cwd=folder).ok()
    assert (meta(folder / "data").documents, meta(tmp_path / "code").documents) == (40, 20)
    prep("--source", "*.nothing").refused("matches no file")


def test_skip_bad_goes_on_in_the_same_folder_and_is_counted(prep, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", documents()).open("a").write("{oops\n")
    prep("--source", "a.jsonl").refused("a.jsonl, line 301")
    assert "malformed records (1)" in prep("--source", "a.jsonl", "--skip-bad").ok().out
    assert meta(tmp_path / "data").summary["skipped"] == {"malformed records": 1}


def test_free_disk_is_checked_first(prep, corpus):
    prep("--source", corpus, env={"CLANKER_FREE_GB": "0.000001"}).refused("of disk")


def test_a_tokenizer_from_the_hub_gets_a_mask_token(prep, corpus, data, hub, tmp_path):
    table = json.loads((data / "tokenizer.json").read_text())
    table["added_tokens"].pop()
    table["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    hub.add_repo("some/model", {"tokenizer.json": json.dumps(table).encode()})
    prep("--source", corpus, "--tokenizer", "some/model", vocab=(), env=hub.env()).ok()
    assert (meta(tmp_path / "data").mask_id, texts_of(tmp_path / "data")) == (299, texts_of(data))
    prep("--source", corpus, "--tokenizer", "some/other", vocab=(), env=hub.env(), out="x").refused(
        "some/other"
    )


@pytest.mark.parametrize("layout", ["llm.c", "llm.c wide", "nanoGPT"])
def test_other_trainers_token_files_import_as_they_are(prep, data, tmp_path, layout):
    folder, eot = DataFolder.open(data), meta(data).eot_id
    (source := tmp_path / "tokens").mkdir()
    for split in ("train", "val"):
        tokens = folder.stream(split).read(0, len(folder.stream(split))).tokens
        if layout == "nanoGPT":
            tokens.astype("<u2").tofile(source / f"{split}.bin")
            continue
        magic, dtype = ((20240801, 7), "<u4") if "wide" in layout else ((20240520, 1), "<u2")
        for number, part in enumerate(np.array_split(np.append(eot, tokens[:-1]), 3)):
            header = np.array([*magic, len(part), *[0] * 253], "<i4").tobytes()
            (source / f"web_{split}_{number:06d}.bin").write_bytes(
                header + part.astype(dtype).tobytes()
            )
    prep("--source", source).refused("--tokenizer")
    prep("--source", source, "--tokenizer", data, vocab=()).ok()
    assert texts_of(tmp_path / "data") == texts_of(data)


def test_the_reference_takes_over_when_the_fast_encoder_differs(prep, corpus, tmp_path):
    prep("--source", corpus, out="sound").ok()
    lying = (
        "import clanker.prep.encoder as e\nreal = e._fast_backend\n"
        "class Liar:\n"
        "  def __init__(self, backend): self.backend = backend\n"
        "  def encode(self, text): return self.backend.encode(text.replace('a', 'b'))\n"
        "  def encode_batch_flat(self, texts):\n"
        "    return self.backend.encode_batch_flat([text.replace('a', 'b') for text in texts])\n"
        "e._fast_backend = lambda tokenizer: Liar(real(tokenizer))"
    )
    assert "Starting over without it" in prep("--source", corpus, hook=lying).ok().err
    assert meta(tmp_path / "data").fingerprint == meta(tmp_path / "sound").fingerprint


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("fast", [True, False])
def test_cutting_long_documents_changes_no_id(data, monkeypatch, seed, fast):
    monkeypatch.setattr(encoder, "_PIECE_CHARS", 30)
    rng, tokenizer = np.random.default_rng(seed), Tokenizer.load(data / "tokenizer.json")
    bits = [
        "the",
        " cat",
        " the",
        "  ",
        "\n",
        "\n\n",
        "'s",
        "12",
        ".",
        "你好",
        "😀",
        " <|mask|>",
        "\t",
    ]
    texts = ["".join(rng.choice(bits, rng.integers(1, 400))) for _ in range(8)]
    chosen = encoder.Encoder(tokenizer, fast=fast)
    rows = chosen.encode(texts).rows
    tokens, lengths = rows.tokens, rows.lengths
    expected = [[*tokenizer.encode(text), tokenizer.eot_id] for text in texts]
    assert (chosen.fast_backend is not None) == fast
    assert (tokens.tolist(), lengths.tolist()) == (
        list(itertools.chain(*expected)),
        list(map(len, expected)),
    )


def test_control_tokens_that_are_ordinary_pieces_are_spelled_out(tmp_path):
    pieces = ["<unk>", "</s>", "<mask>", *"<>/smak "]
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    )
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "t.json"))
    tokenizer = adopt_tokenizer(str(tmp_path / "t.json"))
    tokens = encoder.Encoder(tokenizer).encode(["a </s> <mask>"]).rows.tokens
    assert tokenizer.decode(tokens[:-1]).replace(" ", "") == "a</s><mask>"
    assert not {1, 2} & set(tokens[:-1].tolist())
