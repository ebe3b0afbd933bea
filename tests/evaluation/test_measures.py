import json
import math
import os

import numpy as np
import pytest
import torch

from clanker.evaluation import lengths
from clanker.evaluation.continuations import is_greedy, log_likelihood
from clanker.evaluation.judge import Judge, entropy
from tests.support.commands import before_call, clanker
from tests.support.models import load
from tests.support.runs import documents


def test_a_one_token_answer_is_exact_and_a_uniform_model_pays_ln_v_a_token(trained):
    model = load(trained)
    context = model.tokenizer.encode("The cat sees the")
    exact = model.logits(context + [model.tokenizer.mask_id] * 5)[len(context)].log_softmax(0)
    best = int(exact.argmax())
    assert log_likelihood(model, context, [best]) == pytest.approx(float(exact[best]), abs=1e-5)
    assert is_greedy(model, context, [best]) and not is_greedy(model, context, [0])
    model.network.head.zero_()
    assert log_likelihood(model, context, [5] * 7) == pytest.approx(-7 * math.log(299))


@pytest.mark.slow
def test_the_real_harness_runs_local_tasks(trained, tmp_path):
    pairs = [
        ("The cat sees two", [" horses", " sesroh"]),
        ("A dog feeds some", [" apples", " selppa"]),
    ]
    rows = [{"prompt": p, "choices": c, "text": p + c[0]} for p, c in pairs]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kinds = {
        "choice": ("multiple_choice", "acc", {"doc_to_choice": "choices", "doc_to_target": 0}),
        "rolling": ("loglikelihood_rolling", "bits_per_byte", {"doc_to_target": "text"}),
        "write": (
            "generate_until",
            "exact_match",
            {
                "doc_to_target": "{{choices[0]}}",
                "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
            },
        ),
    }
    for name, (output_type, metric, more) in kinds.items():
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")},
        }
        task = {
            "task": name,
            "test_split": "train",
            "output_type": output_type,
            "doc_to_text": "prompt",
        }
        task |= {"target_delimiter": "", "metric_list": [{"metric": metric}], **source, **more}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    flags = ["--tasks", ",".join(kinds), "--task-dir", tmp_path, "--json"]
    results = clanker("eval", trained, *flags, env={"HF_HOME": str(tmp_path / "home")}).json()[
        "tasks"
    ]
    assert results["choice"]["acc"] == 1
    assert 0.2 < results["rolling"]["bits_per_byte"] < 3
    assert "exact_match" in results["write"]


def test_entropy_in_closed_form():
    assert (entropy([1] * 9), entropy([1, 2, 3, 4])) == (0, pytest.approx(math.log(4)))


@pytest.mark.network
def test_the_judge_prefers_english_and_the_entropy_exposes_repetition(trained):
    name, cpu = "distilbert/distilgpt2", torch.device("cpu")
    english = "The ship left the harbour early in the morning, and nobody saw it again."
    good, bad, flat = (
        Judge(name, cpu).score([text]) for text in (english, english[::-1], " the end" * 40)
    )
    assert (
        flat["generative_perplexity"] < good["generative_perplexity"] < bad["generative_perplexity"]
    )
    assert flat["sample_entropy"] < good["sample_entropy"] / 3
    online = {k: v for k, v in os.environ.items() if k.startswith("HF_")} | {"HF_HUB_OFFLINE": "0"}
    result = clanker(
        "eval", trained, "--judge", name, "--samples", 2, "--seq-len", 24, "--json", env=online
    )
    assert result.json()["sample_entropy"] > 0


def test_a_judge_that_cannot_be_loaded_is_refused_before_any_sampling(trained):
    never = before_call("clanker.inference.generation:Generator.run", "os._exit(9)")
    clanker("eval", trained, "--judge", "no/such-judge", hook=never).refused("no/such-judge")


def test_the_bound_by_length_shares_its_masks_and_reports_short_documents(trained, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(documents(40, seed=3)))
    (tmp_path / "short.txt").write_text("The cat sees.")
    flags = ["eval", trained, "--text", tmp_path / "*.txt", "--json", "--max-tokens", 8192]
    table = clanker(*flags, "--lengths", "128,4,32", "--plot", tmp_path / "plot.html").json()
    assert [row["length"] for row in table["lengths"]] == [4, 32, 128]
    assert table["documents_too_short"] == 1
    assert table["lengths"][0]["nelbo"] > table["lengths"][1]["nelbo"]
    assert (
        clanker(*flags, "--lengths", "32,128").json()["lengths"][0]["nelbo"]
        == table["lengths"][1]["nelbo"]
    )
    assert "Pass keys found" in (tmp_path / "plot.html").read_text()
    clanker(*flags, "--lengths", "100000").refused("No document has 100,000 tokens")
    assert "measured to reach" in clanker("eval", trained, "--seq-len", 256).ok().err


def test_retrieval_is_credited_only_where_the_key_is_read(trained, monkeypatch):
    model = load(trained)

    def copying(batch):
        """Copies from the first key, if that lies within the last 70 tokens."""
        seen, lead = batch.tokens.tolist()[-70:], model.tokenizer.encode(" The pass key is")
        start = next(i for i in range(70) if seen[i : i + len(lead)] == lead) + len(lead)
        return torch.eye(300)[seen[start : start + len(batch.scored)]]

    monkeypatch.setattr(model, "logits_of", copying)
    windows = lengths.windows_of([np.array(model.tokenizer.encode(" ".join(documents(20))))], 256)
    near, far = lengths.by_length(model, windows, [64, 256], 1024)
    assert (near.retrieval, far.retrieval) == ((1,) * 5, (0, 0, 0, 0, 1))
    assert lengths.reach([near, far]) == 64
