"""`convert` on a CPU: how good the block bound gets, and how many tokens a pass the drafts give.

One run converts SmolLM2-135M on prose. The other converts its Instruct form on its own greedy
answers to training questions, and is then asked test questions.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers

import clanker
from benchmarks.reporting import parser, show
from clanker.data.folder import DataFolder
from clanker.evaluation.bound import eval_set_for
from clanker.evaluation.text import Text
from clanker.inference.generation import Generation
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request
from clanker.model_loading.files import open_model

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 128
_SCORED_TOKENS = 8192
_PROSE_PROMPTS, _PROSE_TOKENS = 4, 48
_TIMED_QUESTIONS = 2
_SHORT_DRAFT = 2
_LOOP_TOKENS = 12  # an answer loops if a run of this many tokens comes twice


def convert(parent: str, folder: Path, minutes: float, **data: Any) -> LoadedModel:
    """A folder that holds the finished run already is only loaded."""
    clanker.prepare(folder / "data", tokenizer=parent, **data)
    recipe: dict[str, Any] = {"init_from": parent, "recipe": "convert", "size": "tiny"}
    session: dict[str, Any] = {"budget_hours": minutes / 60, "val_every": 0, "device": "cpu"}
    clanker.train(folder / "data", folder / "run", **recipe, **session)
    return LoadedModel(open_model(str(folder / "run")), "cpu")


def greedy(
    model: LoadedModel, requests: Sequence[Request], strategy: str, block_len: int | None = None
) -> list[Generation]:
    return model.generator().run(requests, SamplingOptions(strategy, block_len, temperature=0))


def tokens_per_pass(generations: Sequence[Generation]) -> float | None:
    passes = sum(each.passes for each in generations)
    return sum(each.new_tokens for each in generations) / passes if passes else None


def has_loop(ids: Sequence[int]) -> bool:
    runs = [tuple(ids[at : at + _LOOP_TOKENS]) for at in range(len(ids) - _LOOP_TOKENS + 1)]
    return len(set(runs)) < len(runs)


def on_prose(asked: argparse.Namespace, folder: Path) -> dict[str, Any]:
    sources = {
        "source": (str(asked.corpus / "train"),),
        "val_source": str(asked.corpus / "validation"),
    }
    model = convert(BASE, folder, asked.minutes, **sources)
    text, bounds = Text.of_folder(model, DataFolder.open(folder / "data")), []
    for each in (model, LoadedModel(open_model(BASE), "cpu")):
        eval_set = eval_set_for(each, text.rows, 256, _SCORED_TOKENS)
        bounds.append(
            eval_set.bound(eval_set.losses(each.network, each.kernels), text.byte_lengths)
        )
    ours, parent = bounds
    assert ours.causal_nll is not None and model.files.provenance is not None
    spans = eval_set.spans.tokens[: len(eval_set.spans.tokens) // 256 * 256].reshape(-1, 256)
    prompts = spans[:: len(spans) // _PROSE_PROMPTS][:_PROSE_PROMPTS, :_PROSE_TOKENS].tolist()
    requests = [model.continuation(ids, _PROSE_TOKENS) for ids in prompts]
    sampled = model.generator().run(requests, SamplingOptions("speculative"))
    return {
        "bound_ratio": ours.nelbo / parent.nelbo,
        "causal_ratio": ours.causal_nll / parent.nelbo,
        "bits_per_byte": ours.bits_per_byte,
        "parent_bits_per_byte": parent.bits_per_byte,
        "prose_tokens_trained": model.files.provenance.tokens,
        "tokens_per_pass_prose": tokens_per_pass(greedy(model, requests, "speculative")),
        "tokens_per_pass_prose_sampled": tokens_per_pass(sampled),
    }


def questions(path: Path, count: int) -> list[dict[str, str]]:
    lines = path.read_text("utf-8").splitlines()[:count]
    return [{"role": "user", "content": json.loads(line)["question"]} for line in lines]


def write_answers(asked: Sequence[dict[str, str]], path: Path) -> None:
    """What `clanker sample --chat --temperature 0 --json` writes."""
    parent = LoadedModel(open_model(INSTRUCT), "cpu")
    answers = greedy(parent, [parent.answer([each], _NEW_TOKENS) for each in asked], "causal")
    with path.open("w", encoding="utf-8") as file:
        for question, answer in zip(asked, answers, strict=True):
            messages = [question, {"role": "assistant", "content": answer.text}]
            print(json.dumps({"messages": messages}), file=file)


def beside_stock(model: LoadedModel, requests: Sequence[Request]) -> tuple[dict[str, float], bool]:
    """Each way's speed over stock `generate`'s, a question at a time, and whether all agree."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    ways = {
        "causal": ("causal", None),
        "speculative": ("speculative", None),
        "speculative_short": ("speculative", _SHORT_DRAFT),
    }
    seconds, all_agree = dict.fromkeys([*ways, "stock"], 0.0), True
    for request in requests:
        began, prompt = time.perf_counter(), torch.tensor([request.parts[0]])
        settings = {"max_new_tokens": _NEW_TOKENS, "do_sample": False}
        ids = stock.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0].tolist()
        seconds["stock"] += time.perf_counter() - began
        for name, way in ways.items():
            began = time.perf_counter()
            (ours,) = greedy(model, [request], *way)
            seconds[name] += time.perf_counter() - began
            all_agree &= ids == ours.ids + ([] if ours.stopped_by is None else [ours.stopped_by])
    return {name: seconds["stock"] / seconds[name] for name in ways}, all_agree


def on_chat(asked: argparse.Namespace, folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    if not (answers := folder / "answers.jsonl").exists():
        write_answers(questions(asked.chat / "train.jsonl", asked.answers), answers)
    model = convert(INSTRUCT, folder, asked.minutes, source=(str(answers),))
    tested = questions(asked.chat / "test.jsonl", asked.questions)
    requests = [model.answer([question], _NEW_TOKENS) for question in tested]
    causal, drafted = (greedy(model, requests, name) for name in ("causal", "speculative"))
    speedups, agrees_with_stock = beside_stock(model, requests[:_TIMED_QUESTIONS])
    straight = [each for each in drafted if not has_loop(each.ids[each.request.given_tokens :])]
    assert model.files.provenance is not None
    return {
        "tokens_per_pass": tokens_per_pass(drafted),
        "identical": agrees_with_stock and [x.ids for x in causal] == [x.ids for x in drafted],
        "tokens_per_pass_without_loops": tokens_per_pass(straight),
        "answers": len(drafted),
        "answers_that_loop": len(drafted) - len(straight),
        "chat_tokens_trained": model.files.provenance.tokens,
        **{f"speedup_{name}": speedup for name, speedup in speedups.items()},
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--corpus", type=Path, help="with train/ and validation/")
    options.add_argument("--chat", type=Path, help="with train.jsonl and test.jsonl of `question`s")
    options.add_argument("--minutes", type=float, default=30, help="of steps, in each run")
    options.add_argument("--answers", type=int, default=320, help="that the parent writes")
    options.add_argument("--questions", type=int, default=16, help="that are tested")
    options.add_argument("--keep", type=Path, help="a folder that keeps the runs, and resumes them")
    asked = options.parse_args()
    if not (asked.corpus or asked.chat):
        options.error("Give --corpus, --chat or both.")
    results: dict[str, Any] = {"threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        root = asked.keep or Path(scratch)
        if asked.corpus:
            results |= on_prose(asked, root / "prose")
        if asked.chat:
            results |= on_chat(asked, root / "chat")
    show(results, asked.json)


if __name__ == "__main__":
    main()
