"""`draft` on a CPU: an hour's drafter for SmolLM2-135M-Instruct, in transformers and llama.cpp.

It trains on questions of the training split, and is timed on test questions, greedy. Each engine's
length of draft, and of prompt lookup, is chosen on training questions.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.convert import INSTRUCT, has_loop, questions
from benchmarks.llama_cpp import LlamaServer, write_f16
from benchmarks.reporting import parser, show
from clanker.evaluation.speed import (
    Way,
    draft_lengths,
    fastest,
    in_turn,
    tokens_per_pass,
    tokens_per_second,
)
from clanker.export.drafter_gguf import write_drafter_gguf
from clanker.export.hf import write_hf
from clanker.inference.stock_decoding import Decoded, decode_with_stock
from clanker.model_loading.files import open_model
from clanker.prep.texts import read_documents

_NEW_TOKENS = 128
_TRIAL_QUESTIONS, _OTHER_PROMPTS = 2, 8
_LOOKUP_LENGTHS = (2, 4)

Prompts = Sequence[Sequence[int]]


def train(source: Path, root: Path, minutes: float) -> None:
    """A folder that holds the finished run already is left as it is."""
    flags = {"recipe": "draft", "size": "tiny", "init-from": INSTRUCT, "source": source}
    flags |= {"budget-hours": minutes / 60, "hours": minutes / 30 + 1, "device": "cpu"}
    flags |= {"val-every": 1000, "run": "run", "runs-root": root, "data-root": root / "data"}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-m", "clanker", "launch", *arguments]
    subprocess.run(command, check=True, stdout=sys.stderr)


def in_transformers(
    export: Path, trial: Prompts, tested: Prompts, others: Prompts
) -> tuple[dict[str, Any], list[Decoded]]:
    """Also returns the plain answers."""
    parent = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    decode = partial(decode_with_stock, parent, stop_ids=[parent.config.eos_token_id])
    load = partial(transformers.AutoModel.from_pretrained, export, dtype=torch.float32)
    most = load().config.block_size - 1
    drafted = [
        Way("drafter", partial(decode, assistant=load(block_size=drafts + 1)), drafts)
        for drafts in draft_lengths(most)
    ]
    lookups = [Way("lookup", partial(decode, prompt_lookup_num_tokens=n), n) for n in (2, 4, 10)]
    best, lookup = (fastest(ways, trial, _NEW_TOKENS) for ways in (drafted, lookups))
    ways = list(dict.fromkeys([Way("plain", decode), lookup, drafted[-1], best]))
    answers = dict(zip(ways, in_turn(ways, tested, _NEW_TOKENS), strict=True))
    plain, full = answers[ways[0]], answers[drafted[-1]]
    straight = [each for each in full if not has_loop(each.ids)]
    speedups = {way: tokens_per_second(answers[way]) / tokens_per_second(plain) for way in ways}
    results = {
        "drafts": most,
        "tokens_per_pass": tokens_per_pass(full),
        "identical": all([x.ids for x in answers[w]] == [x.ids for x in plain] for w in ways[2:]),
        "speedup": speedups[drafted[-1]],
        "best_drafts": best.drafts,
        "best_drafts_speedup": speedups[best],
        "plain_tokens_per_second": tokens_per_second(plain),
        "answers": len(full),
        "answers_that_loop": len(full) - len(straight),
        "tokens_per_pass_without_loops": tokens_per_pass(straight) if straight else None,
        "lookup_drafts": lookup.drafts,
        "lookup_tokens_per_pass": tokens_per_pass(answers[lookup]),
        "lookup_speedup": speedups[lookup],
    }
    if others:
        before, looked_up, after = in_turn(ways[:3], others, _NEW_TOKENS)
        for name, found in (("other", after), ("other_lookup", looked_up)):
            results[f"{name}_tokens_per_pass"] = tokens_per_pass(found)
            results[f"{name}_speedup"] = tokens_per_second(found) / tokens_per_second(before)
    return results, plain


def in_llama_cpp(
    parent: Path, drafter: Path, most: int, trial: Prompts, tested: Prompts, texts: Sequence[str]
) -> dict[str, Any]:
    """`texts` are the answers of `transformers`."""

    def quickest(servers: dict[int, LlamaServer]) -> tuple[int, LlamaServer]:
        def speed(pair: tuple[int, LlamaServer]) -> float:
            return _ratio([pair[1].answer(ids, _NEW_TOKENS) for ids in trial], "seconds")

        return max(servers.items(), key=speed)

    drafted = {n: LlamaServer(parent, drafter, n) for n in sorted({2, most})}
    best, _ = quickest(drafted)
    looked_up, lookup = quickest({n: LlamaServer(parent, None, n) for n in _LOOKUP_LENGTHS})
    servers = {"plain": LlamaServer(parent), "lookup": lookup, most: drafted[most]}
    servers[best] = drafted[best]
    answers: dict[object, list[dict[str, Any]]] = {name: [] for name in servers}
    for prompt in tested:
        for name, server in servers.items():
            answers[name].append(server.answer(prompt, _NEW_TOKENS))
    speeds = {name: _ratio(found, "seconds") for name, found in answers.items()}
    same = (each["text"] == text for each, text in zip(answers[most], texts, strict=True))
    results = {
        "tokens_per_pass": _ratio(answers[most], "passes"),
        "speedup": speeds[most] / speeds["plain"],
        "best_drafts": best,
        "best_drafts_speedup": speeds[best] / speeds["plain"],
        "plain_tokens_per_second": speeds["plain"],
        "answers_as_in_transformers": sum(same),
        "lookup_drafts": looked_up,
        "lookup_tokens_per_pass": _ratio(answers["lookup"], "passes"),
        "lookup_speedup": speeds["lookup"] / speeds["plain"],
    }
    return {f"llama_cpp_{name}": value for name, value in results.items()}


def _ratio(answers: Sequence[dict[str, Any]], per: str) -> float:
    return sum(each["tokens"] for each in answers) / sum(each[per] for each in answers)


def measure(run: Path, chat: Path, other: Path | None, count: int, scratch: Path) -> dict[str, Any]:
    model, tokenizer = open_model(str(run)), transformers.AutoTokenizer.from_pretrained(INSTRUCT)

    def prompts(turns: Sequence[dict[str, str]]) -> Prompts:
        render = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
        return [render([turn])["input_ids"] for turn in turns]

    trial = prompts(questions(chat / "train.jsonl", _TRIAL_QUESTIONS))
    tested = prompts(questions(chat / "test.jsonl", count))
    talks = (
        [each for each in read_documents(str(other)) if not isinstance(each, str)] if other else []
    )
    others = prompts([each.messages[-2] for each in talks[:_OTHER_PROMPTS]])
    write_hf(model, scratch / "drafter")
    results, plain = in_transformers(scratch / "drafter", trial, tested, others)
    print(json.dumps(results))
    write_drafter_gguf(model, drafter := scratch / "drafter.gguf")
    write_f16(INSTRUCT, parent := scratch / "parent.gguf")
    texts = [tokenizer.decode(each.ids, skip_special_tokens=True) for each in plain]
    results |= in_llama_cpp(parent, drafter, results["drafts"], trial, tested, texts)
    assert model.provenance is not None
    return results | {"val_tokens_per_pass": model.provenance.val_tokens_per_pass}


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--chat", type=Path, required=True, help="with train.jsonl and test.jsonl of `question`s"
    )
    options.add_argument("--other", type=Path, help="conversations of another kind, for prompts")
    options.add_argument("--minutes", type=float, default=60, help="of answering and training")
    options.add_argument("--questions", type=int, default=32, help="that are tested")
    options.add_argument("--keep", type=Path, help="a folder that keeps the run, and resumes it")
    asked = options.parse_args()
    if not importlib.util.find_spec("xllamacpp"):
        options.error("It needs llama.cpp's binding: pip install xllamacpp.")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        root = asked.keep or Path(scratch)
        train(asked.chat / "train.jsonl", root, asked.minutes)
        results = measure(root / "run", asked.chat, asked.other, asked.questions, Path(scratch))
    show(results | {"threads": torch.get_num_threads()}, asked.json)


if __name__ == "__main__":
    main()
