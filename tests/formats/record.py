"""Record what a release writes and offers, for the tests beside this file to hold later code to.

Run it with a checkout of the release as the current folder and on PYTHONPATH. Its files name WORK
and the checkout, so choose neutral paths:

    python record.py WORK OUT

Greedy text and scores are recorded. Text that is drawn with a seed may change between releases.
"""

import dataclasses
import importlib
import inspect
import json
import re
import shutil
import signal
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import clanker as package
from clanker.cli.main import COMMANDS
from clanker.cloud import options as cloud_options
from clanker.cloud import verbs
from clanker.options import declare
from tests.support.commands import SHAPE, Command, clanker
from tests.support.hub import Hub
from tests.support.runs import conversations, documents, exchange, write_jsonl

REPO, PARENT_REPO, API_KEY = "you/name", "them/parent", "a-key"
SMALL = [*SHAPE, "--d-model", 8, "--n-heads", 1, "--d-ff", 16, "--set", "model.tie_embeddings=true"]
SWEEP = ["sweep", *SMALL, "--source", "corpus.jsonl", "--vocab-size", 270, "--steps", 4]
SWEEP += ["--run", "pilot", "--device", "cpu", "--json"]
QUESTION = exchange("owl")[0]

GREEDY = "--temperature 0 --max-new-tokens 8"
# Of these commands the values are recorded, and of the next only the fields.
EXACT_COMMANDS = (
    *(f"eval {name} --data-dir tokens" for name in ("export", "parent", "blocks", "converted")),
    "eval converted-export --data-dir tokens",
    "eval chat-export --data-dir talks",
    f"sample parent --prompt The {GREEDY}",
    f"sample converted --prompt The --strategy causal {GREEDY}",
    f"sample chat-export --chat --prompt owl --strategy causal {GREEDY}",
    "inspect talks --limit 1",
)
OTHER_COMMANDS = (
    "status default",
    "runs",
    "eval converted --data-dir tokens --against parent",
    "sample export --prompt The --max-new-tokens 4",
    "inspect tokens --limit 1",
    "plan --size 08b",
    "plan --size 08b --recipe blocks",
    "plan",
)

_CHAT = {"model": "any", "messages": [QUESTION], "temperature": 0}
_COMPLETION = {"model": "any", "prompt": "It lives", "temperature": 0, "max_tokens": 4}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_NEUTRAL = {"seed": 1, "top_p": 0.5, "top_k": 5, "user": "me", "frequency_penalty": 0, "tools": []}
REQUESTS = {
    "health": {"path": "/health"},
    "models": {"path": "/v1/models"},
    "model": {"path": "/v1/models/any/name"},
    "chat": {"path": "/v1/chat/completions", "body": _CHAT | _NEUTRAL},
    "chat, cut": {"path": "/v1/chat/completions", "body": _CHAT | {"max_completion_tokens": 2}},
    "chat, streamed": {"path": "/v1/chat/completions", "body": _CHAT | _STREAM},
    **{
        f"chat, {name}": {"path": "/v1/chat/completions", "body": _CHAT | {"strategy": name}}
        for name in ("causal", "speculative")
    },
    "completion": {"path": "/v1/completions", "body": _COMPLETION | {"n": 2, "stop": ["."]}},
    "completion, streamed": {"path": "/v1/completions", "body": _COMPLETION | _STREAM},
    "logprobs": {
        "path": "/v1/completions",
        "body": _COMPLETION | {"prompt": [[70, 71, 72]], "echo": True, "logprobs": 1},
    },
    "bad value": {"path": "/v1/completions", "body": _COMPLETION | {"n": 0}},
    "no such route": {"path": "/v1/nothing"},
    "wrong key": {"path": "/v1/models", "key": "wrong"},
}


@contextmanager
def serving(model, cwd):
    """The server's address."""
    command = Command("serve", model, "--port", 0, "--api-key", API_KEY, cwd=cwd)
    try:
        command.until(lambda: "http://" in command.out)
        yield re.search(r"http://[\d.:]+", command.out)[0]
    finally:
        command.send(signal.SIGTERM)
        command.wait()


def ask(address, path, body=None, key=API_KEY):
    """The status and the reply. A stream is given as its text, and its last two events."""
    content = body and json.dumps(body).encode()
    request = urllib.request.Request(address + path, content, {"Authorization": f"Bearer {key}"})
    try:
        reply = urllib.request.urlopen(request, timeout=120)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        text = reply.read().decode()
    if not text.startswith("data: "):
        return {"status": reply.status, "reply": json.loads(text)}
    *lines, end = text.strip().split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    parts = (choice for event in events for choice in event["choices"])
    text = "".join(part["delta"]["content"] if "delta" in part else part["text"] for part in parts)
    return {"status": reply.status, "text": text, "events": events[-2:], "end": end}


def flags(parameters):
    return {
        parameter.opts[0]: {
            "variable": parameter.envvar,
            "choices": list(getattr(parameter.type, "choices", [])),
        }
        for parameter in parameters
        if parameter.opts[0].startswith("--")
    }


def python_names():
    functions = {name: getattr(package, name) for name in ("load", "prepare", "train")}
    for name, method in vars(package.LanguageModel).items():
        if not name.startswith("_"):
            functions[f"LanguageModel.{name}"] = method
    names = {name: list(inspect.signature(each).parameters) for name, each in functions.items()}
    for record in (package.Bound, package.Status, package.StepReport):
        public = {*record.__annotations__, *(n for n in vars(record) if not n.startswith("_"))}
        names |= {f"{record.__name__}.{name}": [] for name in sorted(public)}
    return {name: [] for name in package.__all__} | names


def offered():
    commands = {name: importlib.import_module(f"clanker.cli.{name}").command for name in COMMANDS}
    groups = filter(dataclasses.is_dataclass, vars(cloud_options).values())
    modal_verbs = {"": verbs.train, **verbs._VERBS}
    return {
        "flags": {name: flags(command.params) for name, command in commands.items()},
        "modal_flags": flags(option for group in groups for option in declare(group)),
        "modal_verbs": {
            name: [p.opts[0] for p in verb.params if p.opts[0].startswith("--") and not p.hidden]
            for name, verb in modal_verbs.items()
        },
        "python": python_names(),
    }


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_runs(run, work, hub):
    """Each run is left half finished. Returns how a copy of each, its twin, ends."""
    twins = {}

    def train(name, data, *flags, stop=6, steps=30):
        place = ["--ckpt-dir", name, "--data-dir", data, "--device", "cpu"]
        run("train", *place, *flags, "--steps", steps, "--stop-at-step", stop, "--val-every", steps)
        shutil.copytree(work / name, work / f"{name}-twin")
        run("train", "--ckpt-dir", f"{name}-twin", "--hf-repo", "none", "--device", "cpu")
        status = run("status", f"{name}-twin", "--json").json()
        twins[name] = {key: status[key] for key in ("step", "tokens", "loss", "val_nelbo")}

    train("default", "tokens", *SMALL, "--dollars-per-hour", 2)
    train("blocks", "tokens", *SMALL, "--recipe", "blocks")
    train("causal", "tokens", *SMALL, "--recipe", "causal")
    run("export", "default-twin", "--out", "export")
    run("export", "causal-twin", "--out", "parent")
    convert = ["--recipe", "convert", "--size", "tiny", "--seq-len", 32, "--batch", 4]
    train("converted", "tokens", *convert, "--init-from", "parent")
    run("export", "converted-twin", "--out", "converted-export")
    hub.add_repo(PARENT_REPO, files_in(work / "parent"))
    mirror = ["--hf-repo", REPO, "--mirror-data", "--init-from", PARENT_REPO]
    train("mirrored", "tokens", *convert, *mirror, stop=18)
    chat = [*SMALL, "--recipe", "blocks", "--seq-len", 64, "--rope-scale", 1]
    train("chat", "talks", *chat)
    train("talker", "talks", *chat, "--d-model", 24, "--d-ff", 48, "--batch", 8, steps=300)
    run("export", "talker-twin", "--out", "chat-export")
    del twins["talker"]
    return twins


def main(work, out):
    hub = Hub(work)

    def run(*arguments):
        return clanker(*arguments, cwd=work, env=hub.env()).ok()

    def printed(command):
        return run(*command.split(), "--json").json_lines()[0]

    write_jsonl(work / "corpus.jsonl", documents(40))
    talks = (json.dumps({"messages": messages}) + "\n" for messages in conversations(40))
    (work / "talks.jsonl").write_text("".join(talks))
    run("prep", "--out-dir", "tokens", "--source", "corpus.jsonl", "--vocab-size", 270)
    run("prep", "--out-dir", "talks", "--source", "talks.jsonl", "--vocab-size", 300)
    twins = write_runs(run, work, hub)
    sweep = run(*SWEEP, "--lr-scale", "0.1,1").json()
    events = map(json.loads, (work / "default-twin/metrics.jsonl").read_text().splitlines())
    with serving("chat-export", work) as address:
        routes = {name: {"request": r, **ask(address, **r)} for name, r in REQUESTS.items()}
    recorded = {
        "twins": twins,
        "json_values": {command: printed(command) for command in EXACT_COMMANDS},
        "json_fields": {command: list(printed(command)) for command in OTHER_COMMANDS},
        "metrics_fields": {event["event"]: list(event) for event in events},
        "sweep": sweep,
        "routes": routes,
        **offered(),
    }
    exports = ("export", "parent", "converted-export", "chat-export")
    for name in ("tokens", "talks", "checkpoints", *exports, *(twins.keys() - {"mirrored"})):
        spare = () if name == "converted" else ("best-*", "step-00000002")  # to keep it small
        unwanted = shutil.ignore_patterns(".*", "*.log", "*.html", *spare)
        shutil.copytree(work / name, out / name, ignore=unwanted)
    for name in ("corpus.jsonl", "talks.jsonl"):
        shutil.copy(work / name, out)
    for name, content in hub.files(REPO).items():
        if not name.startswith("."):
            (out / "mirror" / name).parent.mkdir(parents=True, exist_ok=True)
            (out / "mirror" / name).write_bytes(content)
    (out / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
