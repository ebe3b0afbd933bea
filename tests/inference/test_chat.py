"""Talking to a model that was trained from scratch on conversations."""

import json
import shutil

import pytest

import clanker as api
from tests.support.commands import QUICK, clanker
from tests.support.models import load
from tests.support.runs import HOMES, conversations, exchange


@pytest.mark.parametrize("strategy", ["causal", "speculative", "confidence"])
def test_it_answers_every_turn_and_stops(chat_run, strategy):
    model = api.load(chat_run)
    for animal in HOMES:
        question, answer = exchange(animal)
        for earlier in ([], exchange("fox", 31)):
            assert (
                model.chat([*earlier, question], strategy=strategy, temperature=0)
                == answer["content"]
            )
    with pytest.raises(api.ClankerError, match="role"):
        model.chat([{"role": "wizard", "content": "Hello"}])


def test_a_run_on_conversations_ends_by_offering_a_chat(chat_run):
    assert "Try `clanker chat " in (chat_run / "train.log").read_text()


def test_stock_transformers_chats_with_the_export(chat_run, tmp_path):
    import transformers

    clanker("export", chat_run, "--out", out := tmp_path / "out").ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    stock = transformers.AutoModelForCausalLM.from_pretrained(out)
    for question, answer in map(exchange, HOMES):
        inputs = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == load(out).chat_ids([question])
        new = stock.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == answer["content"] + "<|im_end|>"


def test_the_chat_command_keeps_the_conversation(chat_run, trained):
    (owl, oak), (bee, hive) = exchange("owl"), exchange("bee")
    typed = f"{owl['content']}\r\n\n{bee['content']}\n/new\n{owl['content']}\n/exit\nunread\n"
    out = clanker("chat", chat_run, "--temperature", 0, stdin=typed.encode()).ok().out
    assert out.split("\n\n") == [oak["content"], hive["content"], oak["content"], ""]
    clanker("chat", trained).refused("no chat template")


def test_answers_that_sample_writes_are_conversations_to_train_on(chat_run, tmp_path):
    questions = [exchange(animal, number)[0]["content"] for animal in HOMES for number in range(10)]
    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in questions))
    flags = ["--chat", "--prompt-file", tmp_path / "q.jsonl", "--temperature", 0, "--json"]
    (tmp_path / "a.jsonl").write_text(clanker("sample", chat_run, *flags).ok().out)
    convert = ["--init-from", chat_run, "--recipe", "convert", "--source", "a.jsonl", "--steps", 3]
    clanker("launch", *convert, "--run", "drafter", cwd=tmp_path).ok()
    question, answer = exchange("carp")
    assert (
        api.load(tmp_path / "checkpoints/drafter").chat([question], temperature=0)
        == answer["content"]
    )
    table = clanker("eval", "drafter", "--text", "a.jsonl", "--json", cwd=tmp_path).json()
    encode = load(chat_run).tokenizer.encode
    assert table["tokens"] == 10 * sum(len(encode(f"It lives in {x}.")) + 1 for x in HOMES.values())


@pytest.mark.slow
def test_the_default_recipe_learns_to_answer_and_to_stop(tmp_path):
    lines = [json.dumps({"messages": messages}) for messages in conversations()]
    (tmp_path / "talks.jsonl").write_text("\n".join(lines))
    shape = [
        *QUICK,
        "--d-model",
        64,
        "--n-layers",
        2,
        "--seq-len",
        128,
        "--batch",
        8,
        "--rope-scale",
        1,
    ]
    flags = ["--source", "talks.jsonl", "--vocab-size", 330, "--steps", 500, "--run", "r"]
    clanker("launch", *shape, *flags, cwd=tmp_path).ok()
    model = api.load(tmp_path / "checkpoints/r")
    for question, answer in map(exchange, HOMES):
        assert model.chat([question], strategy="confidence", temperature=0) == answer["content"]


@pytest.mark.slow
def test_tasks_honour_the_chat_template_and_either_token_limit(chat_run, tmp_path):
    rows = [{"q": q["content"], "a": a["content"]} for q, a in map(exchange, HOMES)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")},
        "test_split": "train",
        "doc_to_text": "q",
        "doc_to_target": "a",
    }
    writing = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    tasks = {
        "whole": writing | {"generation_kwargs": {"until": []}},
        "cut": writing | {"generation_kwargs": {"until": [], "max_new_tokens": 2}},
        "likely": {
            "output_type": "loglikelihood",
            "target_delimiter": "",
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    run = shutil.copytree(chat_run, tmp_path / "run")  # since it keeps the scores
    flags = ["--tasks", ",".join(tasks), "--task-dir", tmp_path, "--chat", "--json"]
    results = clanker("eval", run, *flags, env={"HF_HOME": str(tmp_path / "home")}).json()["tasks"]
    scores = (
        results["whole"]["exact_match"],
        results["cut"]["exact_match"],
        results["likely"]["acc"],
    )
    assert scores == (1, 0, 1)
