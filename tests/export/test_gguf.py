import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import clanker as api
from tests.support.commands import QUICK, SHAPE, clanker
from tests.support.models import LLAMA_3, load, make_parent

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
        ("convert", "llama", {"rope_parameters": LLAMA_3}),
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
        assert json.loads(printed.stdout) == load(tmp_path / "checkpoints/r").tokenizer.encode(
            "It's 12. A cat"
        )
