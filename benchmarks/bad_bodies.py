"""Bad requests: how soon the largest are refused, and whether `/health` answers meanwhile."""

import copy
import http.client
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any

from benchmarks.reporting import parser, show
from clanker.serving.options import MAX_BODY_BYTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_ROOM = MAX_BODY_BYTES - 1000
_HELLO = [{"role": "user", "content": "Hi"}]
_FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}
_PARAMETERS: dict[str, Any] = {
    "n": 2,
    "stop": ["e"],
    "seed": 1,
    "temperature": 1.5,
    "top_p": 0.5,
    "top_k": 3,
    "min_p": 0.1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.5,
    "logit_bias": {"5": 1},
    "response_format": {"type": "json_schema", "json_schema": {"schema": _FUNCTION["parameters"]}},
    "strategy": "confidence",
    "steps": 2,
    "block_len": 4,
    "threshold": 0.5,
    "stream": True,
    "stream_options": {"include_usage": True, "include_denoising": True},
}
_OF_ROUTE: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"suffix": " sea", "rewrite": ["cat", [0, 3]], "echo": True, "logprobs": 2},
    CHAT: {
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": False},
        "top_logprobs": 2,
    },
}
_ODD_VALUES: list[Any] = [
    None,
    True,
    0,
    1,
    -1,
    0.5,
    1e308,
    10**30,
    "",
    " ",
    "\0",
    "é😀",
    "required",
]
_ODD_VALUES += [[], {}, [[]], [{}], [None], [0], [[0, 10**9]], {"type": []}, {"$ref": "#"}]
_ODD_VALUES += [
    "<|mask:0-3|>",
    "a<|mask:9-1|>",
    "<|mask:999999|>",
    "<|mask|><|mask:1-2|>",
    "<|im_end|>",
]

Sent = tuple[str, bytes]  # a route, and a body


def _sent(path: str, **body: Any) -> Sent:
    base = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": _HELLO}
    return path, json.dumps(base | body, separators=(",", ":")).encode()


def _said(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


LARGE_BODIES: dict[str, Callable[[], Sent]] = {
    "objects": lambda: _sent(COMPLETIONS, prompt=[{}] * (_ROOM // 3)),
    "nested_objects": lambda: _sent(COMPLETIONS, prompt=[[{}] * (_ROOM // 3)]),
    "ids": lambda: _sent(COMPLETIONS, prompt=[1] * (_ROOM // 2)),
    "words": lambda: _sent(COMPLETIONS, prompt="a word " * (_ROOM // 7)),
    "one_word": lambda: _sent(COMPLETIONS, prompt="a" * _ROOM),
    "spaces": lambda: _sent(COMPLETIONS, prompt=" " * _ROOM),
    "suffix": lambda: _sent(COMPLETIONS, suffix="x y" * (_ROOM // 3)),
    "stops": lambda: _sent(COMPLETIONS, stop=[0] * (_ROOM // 2)),
    "keys": lambda: _sent(COMPLETIONS, **{str(n): 0 for n in range(_ROOM // 12)}),
    "depth": lambda: (COMPLETIONS, b"[" * _ROOM),
    "message": lambda: _sent(CHAT, messages=_said("<|im_end|>" * (_ROOM // 10))),
    "messages": lambda: _sent(CHAT, messages=_said("") * (_ROOM // 30)),
    "parts": lambda: _sent(CHAT, messages=_said([""] * (_ROOM // 3))),
    "tools": lambda: _sent(CHAT, tools=[{"name": "f", "description": "a b" * (_ROOM // 3)}]),
    "schema": lambda: _sent(
        CHAT, response_format={"type": "json_object", "schema": {"const": "a" * _ROOM}}
    ),
}


def mutated_body(rng: random.Random) -> Sent:
    """A request with a few parameters, in which one value may have been replaced by an odd one."""
    path = rng.choice([COMPLETIONS, CHAT])
    body: dict[str, Any] = (
        {"prompt": "The cat sees "} if path == COMPLETIONS else {"messages": _HELLO}
    )
    body = copy.deepcopy(body | dict(rng.sample([*(_PARAMETERS | _OF_ROUTE[path]).items()], 3)))
    holder: Any = body
    while rng.random() < 0.8:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and rng.random() < 0.7):
            holder[key] = rng.choice(_ODD_VALUES)
            break
        holder = holder[key]
    return path, json.dumps({**body, "max_tokens": rng.choice([0, 1, 4])}).encode()


def _ask(port: int, path: str, body: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds that it took. An error within a stream counts as its kind."""
    began = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        reply = connection.getresponse()
        status = 500 if b'"type": "server_error"' in reply.read() else reply.status
    return status, time.perf_counter() - began


def main() -> None:
    from benchmarks.serving import server

    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--requests", type=int, default=300)
    options.add_argument("--seed", type=int, default=0)
    asked = options.parse_args()
    rng, done, health = random.Random(asked.seed), threading.Event(), list[tuple[int, float]]()
    with server(asked.model) as (client, _):
        port = client.base_url.port or 0

        def watch() -> None:
            while not done.wait(0.02):
                health.append(_ask(port, "/health"))

        _ask(port, "/health")
        (watcher := threading.Thread(target=watch)).start()
        large = {name: _ask(port, *make()) for name, make in LARGE_BODIES.items()}
        mutated = [_ask(port, *mutated_body(rng)) for _ in range(asked.requests)]
        done.set()
        watcher.join()
    results = {
        "statuses": Counter(status for status, _ in [*large.values(), *mutated]),
        "large_seconds": {name: round(seconds, 3) for name, (_, seconds) in large.items()},
        "health_statuses": Counter(status for status, _ in health),
        "slowest_health_seconds": max(seconds for _, seconds in health),
    }
    show(results, asked.json)


if __name__ == "__main__":
    main()
