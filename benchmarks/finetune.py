"""Our LoRA beside `peft` with `transformers`' Trainer, at the same rank, tokens and passes.

Each side tries three learning rates, each in a fresh process on one thread. Every result is scored
by the same code, as a `peft` adapter on the stock parent: on the validation answers, and on general
text, where a rise is forgetting. A time runs from opening the parent to the saved adapter.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers

import clanker
from benchmarks.reporting import in_fresh_process, memory_bytes, parser, show
from clanker.data.folder import DataFolder
from clanker.data.rows import Rows
from clanker.data.tokenizer import Tokenizer
from clanker.evaluation.general_text import PASSAGES
from clanker.export.peft import write_peft
from clanker.model_loading.files import open_model

_CONVERSATIONS_A_STEP = 5  # for about as many steps as ours takes


@dataclass(frozen=True)
class Job:
    parent: str
    data: Path
    rank: int
    epochs: float
    precision: str

    def stock_parent(self) -> Any:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return transformers.AutoModelForCausalLM.from_pretrained(self.parent, dtype=dtype)


def train_ours(job: Job, rate: float, out: Path, recipe: str = "causal") -> None:
    run = out.with_name(f"{out.name}-run")
    options: dict[str, Any] = {"init_from": job.parent, "recipe": recipe, "lora_rank": job.rank}
    options |= {"device": "cpu", "precision": job.precision, "val_every": 0}
    clanker.train(job.data, run, epochs=job.epochs, set=f"optimizer.matrix_lr={rate}", **options)
    write_peft(open_model(str(run)), out)


def train_blocks(job: Job, rate: float, out: Path) -> None:
    train_ours(job, rate, out, "blocks")


def train_peft(job: Job, rate: float, out: Path) -> None:
    """With every linear layer adapted, and no dropout.

    A micro-batch is one conversation. On a CPU, padded and joined ones take more time and memory.
    """
    config = peft.LoraConfig(
        r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    transformers.set_seed(0)
    model = peft.get_peft_model(job.stock_parent(), config)
    model.config.use_cache = False
    examples = [
        {
            "input_ids": each.tokens[:-1].tolist(),
            "labels": np.where(each.scored, each.tokens, -100)[:-1].tolist(),
        }
        for each in DataFolder.open(job.data).stream("train").scored_documents()
    ]
    settings = transformers.TrainingArguments(
        output_dir=str(out),
        num_train_epochs=job.epochs,
        learning_rate=rate,
        warmup_steps=0.05,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=_CONVERSATIONS_A_STEP,
        bf16=job.precision == "bf16",
        use_cpu=True,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.parent)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, settings, collator, examples).train()
    model.save_pretrained(out)


Train = Callable[[Job, float, Path], None]


def timed(train: Train, job: Job, rate: float, out: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    _ = transformers.Trainer, clanker.train  # neither side pays for its imports
    began = time.perf_counter()
    with redirect_stdout(sys.stderr):
        train(job, rate, out)
    return {"seconds": time.perf_counter() - began, "peak_gb": memory_bytes() / 1e9}


@torch.no_grad()
def losses(job: Job, adapter: Path | None) -> dict[str, float]:
    torch.set_num_threads(1)
    model, data = job.stock_parent(), DataFolder.open(job.data)
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter)
    tokenizer = Tokenizer.load(data.tokenizer_file)
    texts = {
        "validation_loss": list(data.stream("val").scored_documents()),
        "general_loss": [Rows.of_documents([np.array(tokenizer.encode(t))]) for t in PASSAGES],
    }
    results = {}
    for name, documents in texts.items():
        each = []
        for document in documents:
            ids, places = (
                torch.tensor(document.tokens),
                torch.tensor(document.scored[1:]).nonzero()[:, 0],
            )
            logits = model(ids[None], logits_to_keep=places, use_cache=False).logits[0]
            each.append(F.cross_entropy(logits.float(), ids[places + 1], reduction="none"))
        results[name] = float(torch.cat(each).mean())
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--corpus", type=Path, required=True, help="with train.jsonl and validation.jsonl"
    )
    options.add_argument("--parent", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--rank", type=int, default=8)
    options.add_argument("--epochs", type=float, default=1)
    options.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    options.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    options.add_argument("--peft-rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    asked = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        data = clanker.prepare(
            Path(scratch, "data"),
            source=str(asked.corpus / "train.jsonl"),
            val_source=str(asked.corpus / "validation.jsonl"),
            tokenizer=str(open_model(asked.parent).tokenizer_file),
        )
        job = Job(asked.parent, data, asked.rank, asked.epochs, asked.precision)
        results: dict[str, Any] = {"parent": in_fresh_process(losses, job, None)}

        def best_of(train: Train, rates: list[float]) -> dict[str, Any]:
            runs = []
            for rate in rates:
                out = Path(scratch, f"{train.__name__}-{rate}")
                run = {"rate": rate, **in_fresh_process(timed, train, job, rate, out)}
                run |= in_fresh_process(losses, job, out)
                run["forgetting"] = run["general_loss"] - results["parent"]["general_loss"]
                print("Measured:", train.__name__, run, flush=True)
                runs.append(run)
            return {**min(runs, key=lambda run: run["validation_loss"]), "runs": runs}

        results["ours"] = best_of(train_ours, asked.rates)
        results["peft"] = best_of(train_peft, asked.peft_rates)
        results["blocks"] = best_of(train_blocks, [results["ours"]["rate"]])
    show(results, asked.json)


if __name__ == "__main__":
    main()
