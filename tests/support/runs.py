"""Small corpora, and looking into run folders."""

import json
import random

import torch

from clanker.run_control.reader import read_status
from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.run import RunFolder
from clanker.run_folder.tensors import read_tensors

_WORDS = [
    ["The cat", "A dog", "My sister", "Our king", "That bird"],
    ["sees", "follows", "paints", "forgets", "feeds"],
    ["the sea", "a garden", "two horses", "the old ship", "some apples"],
    ["today.", "at night.", "again.", "in silence."],
]


def documents(count=300, seed=0):
    rng = random.Random(seed)
    sentences = (
        [" ".join(map(rng.choice, _WORDS)) for _ in range(rng.randint(1, 8))] for _ in range(count)
    )
    return [f"{number}. {' '.join(some)}" for number, some in enumerate(sentences)]


HOMES = {"owl": "a hollow oak", "fox": "a den", "carp": "the mill pond", "bee": "a hive"}


def exchange(animal, number=7):
    return [
        {"role": "user", "content": f"{number}. Where does the {animal} live?"},
        {"role": "assistant", "content": f"It lives in {HOMES[animal]}."},
    ]


def conversations(count=600):
    """Of one exchange or two."""
    rng = random.Random(0)
    for _ in range(count):
        animals = rng.choices(list(HOMES), k=rng.randint(1, 2))
        yield [turn for animal in animals for turn in exchange(animal, rng.randrange(100))]


COLOURS = {"kettle": "red", "wagon": "blue", "ladder": "green", "barrel": "black"}


def facts(count=1500):
    rng = random.Random(0)
    for thing in rng.choices(list(COLOURS), k=count):
        places = rng.choices(["barn", "river", "gate", "mill", "well"], k=rng.randint(1, 3))
        more = "".join(f" It stood by the {place}." for place in places)
        yield f"The colour of the {thing} is {COLOURS[thing]}.{more}"


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def status(run):
    return read_status(RunFolder(run))


def steps_on_disk(run):
    return sorted(checkpoint.step for checkpoint in RunFolder(run).checkpoints())


def logged(run, key="loss"):
    return [
        (event["step"], event[key])
        for event in of_kind(read_metrics(run / "metrics.jsonl"), "step")
    ]


def last_step(run):
    return max((step for step, _ in logged(run)), default=0)


def tensors(run, prefix=""):
    path = RunFolder(run).checkpoints()[0].path
    return dict(read_tensors(sorted(path.glob(f"{prefix}*.safetensors"))))


def assert_close_weights(run, twin, tolerance=2e-3):
    ours, theirs = tensors(run, "weights"), tensors(twin, "weights")
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert torch.dist(ours[name], theirs[name]) <= tolerance * theirs[name].norm(), name


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()  # it may be a link to another copy
    path.write_bytes(content)
