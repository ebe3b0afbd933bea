"""`clanker serve` at 1 and 8 clients beside stock `transformers`, then a soak of mixed requests.

Stock `generate` gets the same model and prompts in this process, the eight as one padded batch:
the best that a server around it could do.
"""

import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import openai
import torch
import transformers

from benchmarks.reporting import parser, show
from clanker.export.hf import write_hf
from clanker.model_loading.files import open_model

_TOPICS = ("tides", "bread", "chess", "rain", "trains", "bees", "glass", "sleep")
_CLIENTS = 8
_KINDS = ("plain", "stream", "several", "not_json", "unsupported", "too_long", "dropped", "cut_off")


def question(number: int) -> list[Any]:
    return [{"role": "user", "content": f"Explain {_TOPICS[number % len(_TOPICS)]} at length."}]


@contextmanager
def server(model: str) -> Iterator[tuple[openai.OpenAI, int]]:
    """A client of it, and its process id."""
    command = [sys.executable, "-m", "clanker", "serve", model, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().split()[-1]
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0), process.pid
        finally:
            process.terminate()


def ours(client: openai.OpenAI, strategy: str, clients: int, tokens: int) -> dict[str, float]:
    def one(number: int) -> tuple[float, int]:
        began, first, count = time.perf_counter(), 0.0, 0
        for chunk in client.chat.completions.create(
            model="",
            messages=question(number),
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"strategy": strategy},
        ):
            first = first or time.perf_counter() - began
            count = chunk.usage.completion_tokens if chunk.usage else count
        return first, count

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        firsts, counts = zip(*pool.map(one, range(clients)), strict=True)
    speed = sum(counts) / (time.perf_counter() - began)
    return {"tokens_per_second": speed, "first_token_seconds": statistics.median(firsts)}


def stock(model: Any, tokenizer: Any, clients: int, tokens: int) -> dict[str, float]:
    batch = [question(number) for number in range(clients)]
    inputs = tokenizer.apply_chat_template(
        batch, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    seconds = []
    for count in (1, tokens):
        began = time.perf_counter()
        out = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - began)
    new = out[:, inputs["input_ids"].shape[1] :]
    written = int((~torch.isin(new, torch.tensor(tokenizer.all_special_ids))).sum())
    return {"tokens_per_second": written / seconds[1], "first_token_seconds": seconds[0]}


def speeds(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    """Medians over rounds in which each way takes its turn, since a machine's speed drifts."""
    timings: dict[str, list[dict[str, float]]] = defaultdict(list)
    with server(name) as (client, _), tempfile.TemporaryDirectory() as out:
        write_hf(open_model(name), Path(out))
        model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(out, padding_side="left")
        ours(client, "causal", 1, 2)  # warm-ups
        stock(model, tokenizer, 1, 2)
        for clients in (1, _CLIENTS) * rounds:
            timings[f"causal_{clients}"].append(ours(client, "causal", clients, tokens))
            timings[f"stock_{clients}"].append(stock(model, tokenizer, clients, tokens))
        for clients in (1, _CLIENTS):  # once, since on a CPU it takes many times as long
            timings[f"speculative_{clients}"].append(ours(client, "speculative", clients, tokens))
    many = timings[f"causal_{_CLIENTS}"]
    return {
        **speed_ratio("throughput_ratio", many, timings["causal_1"]),
        **speed_ratio("ratio_to_stock_1", timings["causal_1"], timings["stock_1"]),
        **speed_ratio("ratio_to_stock", many, timings[f"stock_{_CLIENTS}"]),
        **{way: medians(each) for way, each in timings.items()},
    }


def speed_ratio(
    name: str, over: list[dict[str, float]], under: list[dict[str, float]]
) -> dict[str, Any]:
    pairs = zip(over, under, strict=True)
    ratios = [a["tokens_per_second"] / b["tokens_per_second"] for a, b in pairs]
    extremes = [round(min(ratios), 2), round(max(ratios), 2)]
    return {name: statistics.median(ratios), f"{name}_range": extremes}


def medians(timings: list[dict[str, float]]) -> dict[str, float]:
    return {key: round(statistics.median(each[key] for each in timings), 2) for key in timings[0]}


def soak_request(port: int, number: int) -> bool:
    """Whether it got the status that its kind should. A request that is dropped expects none."""
    rng = random.Random(number)
    kind = rng.choice(_KINDS)
    body: dict[str, Any] = {"prompt": rng.choice(_TOPICS), "max_tokens": rng.randint(1, 4)}
    changes: dict[str, dict[str, Any]] = {
        "stream": {"stream": True},
        "several": {"n": 2, "stop": "e", "strategy": "ancestral"},
        "unsupported": {"mirostat": 1},
        "too_long": {"prompt": [1] * 200_000},
        "dropped": {"stream": rng.random() < 0.5, "max_tokens": 2000},
    }
    body |= changes.get(kind, {})
    content = json.dumps(body).encode()
    sent = content[:-3] if kind in ("not_json", "cut_off") else content
    length = len(content if kind == "cut_off" else sent)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", "/v1/completions", sent, {"Content-Length": str(length)})
        if kind in ("dropped", "cut_off"):
            time.sleep(rng.random() / 5)
            return True
        reply = connection.getresponse()
        reply.read()
        return reply.status == (400 if kind in ("not_json", "unsupported", "too_long") else 200)


def soak(name: str, count: int) -> dict[str, Any]:
    resident, right = [], 0
    with server(name) as (client, pid), ThreadPoolExecutor(_CLIENTS) as pool:
        port = client.base_url.port or 0
        for fifth in range(5):
            numbers = range(fifth * count // 5, (fifth + 1) * count // 5)
            right += sum(pool.map(lambda number: soak_request(port, number), numbers))
            answer = client.completions.create(model="", prompt="The", max_tokens=2)
            kilobytes = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            resident.append(round(int(kilobytes[0]) / 1000))
    return {
        "soak_requests": count,
        "soak_wrong_statuses": count - right,
        "soak_still_answers": answer.choices[0].finish_reason is not None,
        "soak_resident_mb": resident,
    }


def converted(folder: Path) -> str:
    """With a few steps, its drafts are nearly untrained."""
    source = folder / "talks.jsonl"
    talks = [
        [*question(n), {"role": "assistant", "content": f"Part {n} is about it. " * 4}]
        for n in range(60)
    ]
    source.write_text("\n".join(json.dumps({"messages": talk}) for talk in talks))
    flags = ["--init-from=HuggingFaceTB/SmolLM2-135M-Instruct", "--recipe=convert", "--size=tiny"]
    places = [
        f"--source={source}",
        f"--data-root={folder}/data",
        f"--runs-root={folder}",
        "--run=run",
    ]
    command = [
        sys.executable,
        "-m",
        "clanker",
        "launch",
        *flags,
        *places,
        "--steps=4",
        "--val-every=0",
    ]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return str(folder / "run")


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--model", help="a converted chat model; by default one is made in 4 steps"
    )
    options.add_argument("--tokens", type=int, default=128, help="in each answer")
    options.add_argument("--rounds", type=int, default=5, help="of timing")
    options.add_argument("--requests", type=int, default=500, help="in the soak")
    asked = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        name = asked.model or converted(Path(scratch))
        results = speeds(name, asked.tokens, asked.rounds) | soak(name, asked.requests)
    show({**results, "threads": torch.get_num_threads()}, asked.json)


if __name__ == "__main__":
    main()
