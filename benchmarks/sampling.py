"""What the cache and parallel steps buy and cost, for a model whose attention looks both ways.

The baseline is stock `transformers` on the whole sequence for each token, with only the logits that
are needed. It is the same computation as our `--no-cache`, whose samples stand for its quality.
Quality is the new text's perplexity under an outside judge. Repetition would lower it, so its
entropy stands beside it.
"""

import math
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

import clanker
from benchmarks.baseline import Baseline
from benchmarks.reporting import parser, show
from benchmarks.trial import CPU, prepare_corpus
from clanker.data.folder import DataFolder
from clanker.evaluation.judge import Judge
from clanker.evaluation.lengths import windows_of
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request
from clanker.model_loading.files import open_model
from clanker.run_folder.tensors import named_weights

_PROMPT_TOKENS, _NEW_TOKENS, _VOCAB_SIZE = 512, 64, 2048
_TIMED_PROMPTS = 4  # of the baseline
_WAYS = {
    "no_cache": SamplingOptions(no_cache=True),
    "default": SamplingOptions(),
    "eight_steps": SamplingOptions(steps=8),
}


@torch.inference_mode()
def stock_seconds_of(model: LoadedModel, prompts: Sequence[list[int]]) -> float:
    """The median time to fill in the new tokens, one a pass."""
    config, seconds = model.network.config, []
    stock = Baseline(model.files.shape, config.vocab_size, config.mask_id, CPU).model
    stock.load_state_dict(named_weights(model.network))
    for prompt in prompts:
        tokens = torch.tensor([prompt + [config.mask_id] * _NEW_TOKENS])
        began = time.perf_counter()
        for place in torch.arange(len(prompt), tokens.shape[1]).split(1):
            logits = stock(tokens, use_cache=False, logits_to_keep=place).logits[0]
            tokens[0, place] = logits.softmax(dim=1).multinomial(1)[0]
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def generate(model: LoadedModel, prompt: list[int], options: SamplingOptions) -> tuple[str, float]:
    """The new text, and the seconds that it took. With no stop ids, end-of-text is ruled out."""
    request = Request((prompt, _NEW_TOKENS), number=sum(prompt))
    generator = model.generator(context=request.length)
    began = time.perf_counter()
    (generation,) = generator.run([request], options)
    return generation.text, time.perf_counter() - began


def measure(model: LoadedModel, data: DataFolder, count: int, judge: Judge) -> dict[str, Any]:
    windows = windows_of(list(data.stream("val").documents()), _PROMPT_TOKENS)
    prompts = [windows[n * len(windows) // count].tolist() for n in range(count)]
    stock_seconds = stock_seconds_of(model, prompts[:_TIMED_PROMPTS])
    ways, losses = {}, {}
    for name, options in _WAYS.items():
        texts, times = zip(*(generate(model, p, options) for p in prompts), strict=True)
        scores = [judge.score([text]) for text in texts]
        losses[name] = [math.log(score["generative_perplexity"]) for score in scores]
        gaps = [a - b for a, b in zip(losses[name], losses["no_cache"], strict=True)]
        ways[name] = {
            "seconds": statistics.median(times),
            "speedup": stock_seconds / statistics.median(times),
            "judge_nats": statistics.fmean(losses[name]),
            "over_no_cache": statistics.fmean(gaps),
            "over_no_cache_stderr": statistics.stdev(gaps) / count**0.5,
            "entropy": statistics.fmean(score["sample_entropy"] for score in scores),
        }
    return {"speedup": ways["default"]["speedup"], "stock_seconds": stock_seconds, **ways}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--corpus", type=Path, required=True, help="with train/ and validation/")
    options.add_argument("--steps", type=int, default=400, help="of training")
    options.add_argument("--prompts", type=int, default=64, help="two or more")
    options.add_argument("--judge", default="openai-community/gpt2")
    options.add_argument("--keep", type=Path, help="a folder that keeps the run, and resumes it")
    asked = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        root, judge = asked.keep or Path(scratch), Judge(asked.judge, CPU)
        data, run = prepare_corpus(asked.corpus, root / "data", _VOCAB_SIZE), root / "run"
        clanker.train(data.path, run, size="tiny", steps=asked.steps, val_every=0, device="cpu")
        results = measure(LoadedModel(open_model(str(run)), "cpu"), data, asked.prompts, judge)
    show(results, asked.json)


if __name__ == "__main__":
    main()
