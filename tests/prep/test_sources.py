"""Prep from end to end on datasets and conversations, and what it says of them."""

import json
import math
import random
import signal

import pytest
import tokenizers

from clanker import ClankerError, prepare
from clanker.data.chat_format import CHAT_FILE, CHATML, ChatFormat
from clanker.data.folder import DataFolder
from clanker.data.text_loss import loss_warning, own_byte_lengths
from clanker.data.tokenizer import Tokenizer
from clanker.prep.vocabulary import cut_long_words
from tests.prep.test_datasets import jsonl, turns
from tests.prep.test_prepare import ADD_SHARD, contents, meta, prep, texts_of  # noqa: F401
from tests.support.commands import KILL, QUICK, Command, before_call, clanker
from tests.support.runs import documents, write_jsonl

# ruff: noqa: F811

ANSWERS = documents(120, seed=2)


@pytest.fixture
def talks(tmp_path):
    records = ({"messages": turns("Well? <|im_end|>", answer)} for answer in ANSWERS)
    (tmp_path / "talks.jsonl").write_text(jsonl(records))
    return tmp_path / "talks.jsonl"


@pytest.fixture
def parent(tmp_path, data):
    """A tokenizer's folder with a template of its own."""
    backend = tokenizers.Tokenizer.from_file(str(data / "tokenizer.json"))
    backend.add_special_tokens(["<|turn|>"])
    (folder := tmp_path / "parent").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% endif %}{{ m.role }}:{{ m.content }}<|turn|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return folder


def scored_texts(folder):
    lines = clanker("inspect", folder, "--json").json_lines()
    return sorted(answer for line in lines for answer in line.get("scored", ()))


def test_conversations_mix_with_text_and_only_their_answers_are_scored(
    prep, talks, corpus, tmp_path
):
    sources = ["--source", talks, "--source", corpus]
    result = prep(*sources).ok()
    assert "ChatML" in result.err and "120 conversations" in result.out
    assert scored_texts(tmp_path / "data") == sorted(f"{answer}<|im_end|>" for answer in ANSWERS)
    assert (meta(tmp_path / "data").documents, meta(tmp_path / "data").vocab_size) == (420, 300)
    assert ChatFormat.beside(tmp_path / "data/tokenizer.json") == CHATML
    assert "assistant\n⟦" in clanker("inspect", tmp_path / "data").ok().out
    killed = prep(*sources, out="again", hook=before_call(ADD_SHARD, f"if calls == 4: {KILL}"))
    assert killed.code == -signal.SIGKILL
    prep(*sources, out="again").ok()
    assert contents(tmp_path / "again") == contents(tmp_path / "data")


def test_a_parents_template_is_used_and_what_it_refuses_is_counted(prep, talks, parent, tmp_path):
    flags = ["--source", talks, "--tokenizer", parent]
    system = {"role": "system", "content": "x"}
    talks.write_text(talks.read_text() + jsonl([{"messages": [system, *turns("a", "b" * 900)]}]))
    prep(*flags, vocab=()).refused("talks.jsonl, line 121", "No system", "--skip-bad")
    assert "template refuses (1)" in prep(*flags, "--skip-bad", vocab=()).ok().out
    assert scored_texts(tmp_path / "data") == sorted(f"{answer}<|turn|>" for answer in ANSWERS)
    (parent / "chat_template.jinja").write_text(CHATML.template)
    prep(*flags, "--skip-bad", vocab=()).refused("changed")


def test_template_arguments_are_stored_with_the_format(prep, talks, parent, tmp_path):
    template = parent / "chat_template.jinja"
    template.write_text("{% if brief is false %}{{ tone }}{% endif %}" + template.read_text())
    flags = ["--source", talks, "--tokenizer", parent, "--template-arg", "tone=At length. "]
    prep(*flags, "--template-arg", "brief", vocab=()).refused("NAME=VALUE")
    result = prep(*flags, "--template-arg", "brief=False", "--template-arg", "breif=1", vocab=())
    assert "never reads the argument breif" in result.ok().err
    stored = ChatFormat.beside(tmp_path / "data/tokenizer.json")
    assert stored == meta(tmp_path / "data").chat
    assert stored.arguments == {"brief": False, "tone": "At length. ", "breif": 1}
    lines = clanker("inspect", tmp_path / "data", "--json").json_lines()
    assert all(line["text"].startswith("At length. user:") for line in lines)
    prep(*flags, vocab=()).refused("--template-arg was")


def test_a_template_leaves_the_fingerprint_of_plain_text_alone(prep, corpus, parent, hub, tmp_path):
    hub.add_repo("some/model", {path.name: path.read_bytes() for path in parent.iterdir()})
    prep("--source", corpus, "--tokenizer", "some/model", vocab=(), env=hub.env()).ok()
    (parent / "chat_template.jinja").unlink()
    prep("--source", corpus, "--tokenizer", parent, vocab=(), out="bare").ok()
    assert "<|turn|>" in json.loads((tmp_path / "data" / CHAT_FILE).read_text())["template"]
    assert meta(tmp_path / "data").fingerprint == meta(tmp_path / "bare").fingerprint


def test_conversations_that_turn_up_late_get_the_default_template(prep, talks, data, tmp_path):
    mixed = write_jsonl(tmp_path / "mixed.jsonl", documents())
    mixed.write_text(mixed.read_text() + talks.read_text())
    val = write_jsonl(tmp_path / "val.jsonl", documents(5, seed=9))
    flags = ["--source", mixed, "--val-source", val, "--tokenizer", data]
    result = prep(*flags, vocab=(), hook="import clanker.prep.preview as v; v._CHARS = 999").ok()
    assert "Starting over" in result.err and "added to its vocabulary" in result.err
    assert (meta(tmp_path / "data").conversations, meta(tmp_path / "data").vocab_size) == (120, 302)


def test_scale_never_cuts_a_conversation(prep, talks, tmp_path):
    prep("--source", talks, "--scale", 2e-6).ok()
    assert set(scored_texts(tmp_path / "data")) < {f"{answer}<|im_end|>" for answer in ANSWERS}
    assert meta(tmp_path / "data").conversations == meta(tmp_path / "data").documents


@pytest.mark.parametrize("command", ["prep", "launch"])
def test_a_datasets_folder_is_shown_before_it_is_tokenized(tmp_path, command):
    (folder := tmp_path / "set").mkdir()
    texts = documents(100)
    write_jsonl(folder / "train.jsonl", texts[:80])
    write_jsonl(folder / "validation.jsonl", texts[80:90])
    write_jsonl(folder / "test.jsonl", texts[90:])
    (folder / "README.md").write_text("A card.")
    (folder / "dataset_info.json").write_text('{"description": "Some words of metadata."}')
    own = ["--out-dir", "data/made"] if command == "prep" else ["--size", "tiny", "--prepare-only"]
    flags = [command, *own, "--source", "set", "--vocab-size", 300, "--scale", 4]
    result = clanker(*flags, cwd=tmp_path).ok()
    before, _, after = result.err.partition("Training a tokenizer with a vocabulary of 300")
    for words in ("split 'train': text in 'text'", "80 documents", "test.jsonl", "'validation'"):
        assert words in before
    assert "--scale 4 asks for 4,000,000,000 tokens" in after
    (made,) = (tmp_path / "data").iterdir()
    assert texts_of(made) == [texts[:80], texts[80:90]]
    kept = meta(made).summary["sources"][0]
    assert (kept["documents"], kept["split"], kept["read"]) == (80, "train", ["text in 'text'"])
    assert kept["start"][:40] in before and kept["typical_length"] > 20


def test_a_large_sources_documents_are_estimated(prep, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", documents(6000))
    hook = "import clanker.prep.preview as v; v._CHARS = 400_000"
    assert "about" in prep("--source", "a.jsonl", "--scale", 2e-6, hook=hook).ok().err
    assert meta(tmp_path / "data").summary["sources"][0]["documents"] == pytest.approx(6000, 0.1)


def test_source_code_is_chosen_by_its_suffix(prep, tmp_path):
    (folder := tmp_path / "code/test").mkdir(parents=True)
    for number, text in enumerate(documents(40)):
        (folder / f"{number}.{'PY' if number % 2 else 'json'}").write_text(text)
    prep("--source", "code", "--suffix", "py").ok()
    assert meta(tmp_path / "data").documents == 20
    prep("--source", "code", "--suffix", ".rs", out="none").refused(".rs", ".json")


def test_a_books_validation_text_is_not_its_licence(prep, tmp_path):
    story, licence = "\n\n".join(documents(60)), "These terms govern copies.\n\n" * 60
    (tmp_path / "book.txt").write_text(f"{licence}{story}\n\n{licence}")
    prep("--source", "book.txt").ok()
    train, (val,) = texts_of(tmp_path / "data")
    assert val in story and not any(val in part for part in train)


def test_a_lossy_tokenizer_is_named_and_the_texts_own_bytes_count(prep, data, tmp_path):
    pieces = ["<unk>", *"abcdefghijklmnopqrstuvwxyz .0123456789"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(tmp_path / "lossy.json"))
    write_jsonl(tmp_path / "a.jsonl", [f"Day {n:03d} 水水水水" for n in range(100)])
    val = write_jsonl(
        tmp_path / "val.jsonl", held := [f"Day {n} 水水水水" for n in range(100, 110)]
    )
    result = prep("--source", "a.jsonl", "--val-source", val, "--tokenizer", "lossy.json", vocab=())
    assert "loses 65.0% of the text's bytes" in result.ok().err and "'水'" in result.err
    folder = DataFolder.open(tmp_path / "data")
    tokenizer, stream = Tokenizer.load(folder.tokenizer_file), folder.stream("val")
    for lengths in (folder.byte_lengths(tokenizer), own_byte_lengths(tokenizer, held)):
        assert lengths[stream.read(0, len(stream)).tokens].sum() == pytest.approx(200)
    train = ["train", "--data-dir", folder.path, "--ckpt-dir", tmp_path / "run", *QUICK]
    clanker(*train, "--steps", 1).ok()
    for text in (["--text", val], ["--data-dir", folder.path]):
        score = clanker("eval", tmp_path / "run", *text, "--json").json()
        bits = score["nelbo"] * score["tokens"] / math.log(2)
        assert score["bits_per_byte"] == pytest.approx(bits / 200)
    assert loss_warning(Tokenizer.load(data / "tokenizer.json"), held) is None


@pytest.mark.parametrize("letters", ["acgt", "=-", " \n"])
def test_only_very_long_words_are_cut_for_training(letters):
    word, prose = "".join(random.Random(0).choices(letters, k=50_000)), " ".join(documents())
    parts = list(cut_long_words(prose + word + prose))
    assert "".join(parts) == prose + word + prose and max(map(len, parts[1:-1])) <= 1024
    assert list(cut_long_words(prose)) == [prose]


def test_sigterm_is_heard_while_the_tokenizer_trains(tmp_path):
    """The word is left whole here, on which training would take hours."""
    (tmp_path / "a.txt").write_text("".join(random.Random(0).choices("acgt", k=3_000_000)))
    whole = "import clanker.prep.first_pass as b; b.cut_long_words = lambda text: [text]\n"
    stop = "import threading; threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()"
    hook = whole + before_call("clanker.prep.vocabulary:_train_bpe", stop)
    command = Command("prep", "--out-dir", "data", "--source", "a.txt", cwd=tmp_path, hook=hook)
    assert command.wait(60).code == 128 + signal.SIGTERM
    assert not (tmp_path / "data/tokenizer.json").exists()


def test_sample_and_eval_read_the_fields_that_they_are_given(twin, tmp_path):
    texts = documents(20)
    records = [{"id": "a1", "prompt": text[:12], "story": text} for text in texts]
    (path := tmp_path / "a.jsonl").write_text(jsonl(records))
    sample = ["sample", twin, "--prompt-file", path, "--max-new-tokens", 1, "--json"]
    assert [line["prompt"] for line in clanker(*sample).json_lines()] == [t[:12] for t in texts]
    assert clanker(*sample, "--text-field", "id").json_lines()[0]["prompt"] == "a1"
    clanker("eval", twin, "--text", path).refused("'prompt', 'story'")
    chosen = clanker("eval", twin, "--text", path, "--text-field", "story", "--json").json()
    plain = write_jsonl(tmp_path / "plain.jsonl", texts)
    assert chosen == clanker("eval", twin, "--text", plain, "--json").json()


def test_python_prepares_what_the_command_does(corpus, data, tmp_path):
    path = prepare(tmp_path / "made", source=corpus, text_field="text", vocab_size=300)
    assert meta(path).fingerprint == meta(data).fingerprint
    with pytest.raises(ClankerError, match="no option 'sources'"):
        prepare(tmp_path / "other", sources=[corpus])
