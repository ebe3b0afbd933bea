import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import tokenizers

import clanker as api
from tests.support.commands import QUICK, SHAPE, clanker
from tests.support.models import (
    FAMILIES,
    load,
    make_parent,
    make_parent_with_start_token,
    train_from,
)
from tests.support.runs import documents

pytestmark = [
    pytest.mark.network,
    pytest.mark.skipif(not shutil.which("llama-diffusion-cli"), reason="needs llama.cpp"),
]


def llama(program, *arguments):
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(params=["with QK-norm", "without"])
def model(request, trained, data, run, tmp_path):
    if request.param == "with QK-norm":
        return trained
    (tmp_path / "llama.toml").write_text("[model]\nqk_norm = false\ntie_embeddings = true\n")
    flags = [*SHAPE, "--recipe", tmp_path / "llama.toml", "--steps", 300, "--batch", 8]
    clanker("train", "--data-dir", data, "--ckpt-dir", run, *flags).ok()
    return run


def test_llama_cpp_has_our_token_ids_and_our_greedy_output(model, tmp_path):
    clanker("export", model, "--format", "gguf", "--out", file := tmp_path / "m.gguf").ok()
    ours, text = api.load(model, device="cpu"), "It's 12.  The cat\nsees Բարեւ 你好 😀"
    assert json.loads(llama("llama-tokenize", "-m", file, "-p", text, "--ids").stdout) == load(
        model
    ).tokenizer.encode(text)
    answers = set()
    for prompt in (
        "The cat sees the old",
        "Our king paints two",
        "My sister for",
        "That b",
        "A dog fe",
    ):
        # In one step every masked place takes its likeliest token, so no order can differ.
        (answer,) = ours.generate([prompt], max_new_tokens=4, temperature=0, steps=1)
        length = len(load(model).tokenizer.encode(prompt)) + 4
        flags = ["-ub", length, "--diffusion-steps", 1, "--diffusion-eps", 0.001, "--top-k", 1]
        # It prints through a thread, whose last lines are lost if the program exits first.
        runs = (llama("llama-diffusion-cli", "-m", file, "-p", prompt, *flags) for _ in range(100))
        printed = (re.search(r"total time.*I \n(.*)\n", run.stderr, re.DOTALL) for run in runs)
        assert next(filter(None, printed))[1] == answer.replace(" .", ".")  # as llama.cpp tidies it
        answers.add(answer)
    assert len(answers) >= 4


@pytest.mark.parametrize(
    ("recipe", "kind", "settings"),
    [
        ("blocks", "qwen3", {"head_dim": 16}),
        ("convert", "llama", {"tie_word_embeddings": True}),
        *(("convert", *family) for family in FAMILIES.values()),
    ],
)
def test_llama_cpp_has_a_block_models_causal_logits(recipe, kind, settings, data, run, tmp_path):
    make_parent(tmp_path / "parent", data, kind, **settings)
    flags = ["--recipe", recipe, "--size", "tiny", "--batch", 2, "--steps", 2, "--val-every", 0]
    clanker(
        "train", "--data-dir", data, "--ckpt-dir", run, "--init-from", tmp_path / "parent", *flags
    ).ok()
    clanker("export", run, "--format", "gguf", "--out", file := tmp_path / "m.gguf").ok()
    prompt = "The cat sees the old ship at night. My sister paints two horses"
    # The logits go to a file. Text that llama.cpp prints may be cut short when the program exits.
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    in_float32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama("llama-debug", "-m", file, "-p", prompt, *saving, *in_float32)
    theirs = np.fromfile(tmp_path / "llamacpp-m.bin", np.float32)
    loaded = load(run)
    ours = loaded.logits(loaded.tokenizer.encode(prompt))[-1].numpy()
    np.testing.assert_allclose(theirs[:-1], ours[:-1], atol=1e-4)  # we rule out the last, the mask


@pytest.mark.parametrize(
    ("name", "refusal"),
    [("FacebookAI/roberta-base", None), ("google-bert/bert-base-cased", "WordPiece")],
)
def test_an_older_tokenizer_is_exported_or_refused_by_name(name, refusal, corpus, tmp_path):
    from huggingface_hub import hf_hub_download

    flags = [
        "--source",
        corpus,
        "--tokenizer",
        hf_hub_download(name, "tokenizer.json"),
        "--steps",
        1,
    ]
    clanker("launch", *QUICK, *flags, "--run", "r", cwd=tmp_path).ok()
    result = clanker("export", "r", "--format", "gguf", "--out", "m.gguf", cwd=tmp_path)
    if refusal:
        result.refused(refusal)
    else:
        printed = llama(
            "llama-tokenize", "-m", tmp_path / "m.gguf", "-p", "It's 12. A cat", "--ids"
        )
        model = load(tmp_path / "checkpoints/r")
        assert json.loads(printed.stdout) == [0, *model.tokenizer.encode("It's 12. A cat")]


def test_llama_cpp_adds_a_parents_start_token(data, corpus, run, tmp_path):
    _, tokenizer = make_parent_with_start_token(parent := tmp_path / "parent", data)
    own = api.prepare(tmp_path / "data", source=str(corpus), tokenizer=str(parent))
    train_from(parent, "convert", own, run).ok()
    clanker("export", run, "--format", "gguf", "--out", file := tmp_path / "m.gguf").ok()
    printed = llama("llama-tokenize", "-m", file, "-p", "The cat sees", "--ids").stdout
    assert json.loads(printed) == tokenizer.encode("The cat sees")


def test_llama_cpp_has_the_ids_of_a_tokenizer_like_mistrals(corpus, run, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=380, special_tokens=fixed)
    backend.train_from_iterator(documents(), trainer)
    table = json.loads(backend.to_str())
    table["added_tokens"] = table["added_tokens"][:3]
    table["pre_tokenizer"]["split"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(table))
    own = api.prepare(tmp_path / "data", source=str(corpus), tokenizer=str(tmp_path))
    api.train(own, run, size="tiny", recipe="causal", steps=1, batch=2, val_every=0)
    clanker("export", run, "--format", "gguf", "--out", file := tmp_path / "m.gguf").ok()
    text = "The cat sees  two horses.\nԲարեւ 12"
    printed = llama("llama-tokenize", "-m", file, "-p", text, "--ids").stdout
    assert json.loads(printed) == load(run).tokenizer.encode(text)


def test_llama_cpp_denoises_an_adapted_qwen2_as_we_do(data, run, tmp_path):
    make_parent(tmp_path / "parent", data, "qwen2", tie_word_embeddings=True)
    train_from(tmp_path / "parent", "adapt", data, run).ok()
    clanker("export", run, "--format", "gguf", "--out", file := tmp_path / "m.gguf").ok()
    model, prompt = load(run), "The cat sees the old ship<|mask|><|mask|>"
    saving = ["--save-logits", "--logits-output-dir", tmp_path, "-fa", "off"]
    llama("llama-debug", "-m", file, "-p", prompt, *saving)
    ids = np.fromfile(tmp_path / "llamacpp-m-tokens.bin", np.int32).tolist()
    theirs = np.fromfile(tmp_path / "llamacpp-m.bin", np.float32)
    np.testing.assert_allclose(theirs[:-1], model.logits(ids)[-1, :-1].numpy(), atol=1e-3)
