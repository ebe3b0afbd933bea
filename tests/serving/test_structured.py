"""JSON that fits a schema, tool calls and reasoning."""

import json
import random
import threading
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from clanker.data.chat_format import CHATML
from clanker.inference.options import SamplingOptions
from clanker.serving.answers import AnswerReader
from clanker.serving.errors import ApiError
from clanker.serving.options import CapacityOptions
from clanker.serving.service import Service
from clanker.serving.tool_calls import CallForm
from tests.support.commands import QUICK, clanker
from tests.support.models import load, make_parent
from tests.support.runs import HOMES, exchange
from tests.support.server import serving
from tests.support.templates import SHAPES, save_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "parameters": {
            "type": "object",
            "properties": {"animal": {"enum": list(HOMES)}},
            "required": ["animal"],
        },
    },
}
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATES = {
    **{name: SHAPES[name] for name in ("qwen3", "llama3", "gemma", "mistral")},
    "ours": CHATML.template,
    "llama 3.1": SHAPES["llama3"].replace(
        "m.tool_calls | map(attribute='function') | list | tojson",
        """'{"name": "' + m.tool_calls[0].function.name + '", "parameters": ' + """
        "m.tool_calls[0].function.arguments | tojson + '}'",
    ),
    "mistral, name first": SHAPES["mistral"].replace(
        "call.function | tojson + call.id",
        "call.function.name + '<|body|>' + call.function.arguments | tojson",
    ),
    "thinker": SHAPES["qwen3"].replace("is false else ''", "is false else '<think>\\n'"),
}


class Pet(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=8)]
    kind: Literal["owl", "fox"]
    legs: Annotated[int, pydantic.Field(ge=0, le=8)]
    tricks: Annotated[list[bool], pydantic.Field(max_length=3)]


AS_PET = {"type": "json_schema", "json_schema": {"name": "Pet", "schema": Pet.model_json_schema()}}


@pytest.fixture
def service_with(data, tmp_path):
    """Of a model with random weights and that template."""
    services = []

    def make(template):
        make_parent(tmp_path, data, vocab_size=310)
        save_tokenizer(tmp_path, (data / "tokenizer.json").read_text(), template)
        services.append(Service(load(tmp_path), SamplingOptions(), CapacityOptions(context=1024)))
        return services[-1]

    yield make
    for service in services:
        service.scheduler.close()


def reply_of(service, **body):
    changed = threading.Semaphore(0)
    reply = service.chat(
        json.dumps({"messages": HELLO, "seed": 1} | body).encode(), changed.release
    )[1]
    service.scheduler.submit(reply.choices)
    while not reply.is_finished:
        assert changed.acquire(timeout=120)
    return reply.whole()


def test_random_weights_give_json_that_fits_the_schema(service_with):
    reply = reply_of(service_with(CHATML.template), response_format=AS_PET, n=8, temperature=1.5)
    pets = [Pet.model_validate_json(choice["message"]["content"]) for choice in reply["choices"]]
    assert len({pet.name for pet in pets}) > 4
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_gives_the_same_json(chat_run, temperature):
    service = Service(load(chat_run), SamplingOptions(), CapacityOptions())
    home = {
        "type": "json_object",
        "schema": {"enum": [f"It lives in {x}." for x in HOMES.values()]},
    }
    for response_format in (AS_PET, home):
        asked = {"response_format": response_format, "temperature": temperature, "n": 3}
        asked["messages"] = exchange("fox")[:1]
        both = [
            reply_of(service, **asked, strategy=s)["choices"] for s in ("causal", "speculative")
        ]
        assert both[0] == both[1] and json.loads(both[0][0]["message"]["content"])
    service.scheduler.close()


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "thinker"])
def test_a_demanded_call_is_written_and_read_in_each_templates_form(service_with, name):
    service = service_with(TEMPLATES[name])
    other = {"type": "function", "function": {"name": "rest"}}
    for choice in ("required", {"type": "function", "function": {"name": "find"}}):
        reply = reply_of(service, tools=[other, TOOL], tool_choice=choice, n=4)
        for each in reply["choices"]:
            (call,), message = each["message"]["tool_calls"], each["message"]
            assert (each["finish_reason"], message["content"]) == ("tool_calls", None)
            arguments = json.loads(call["function"]["arguments"])
            is_find = call["function"]["name"] == "find"
            assert (
                arguments["animal"] in HOMES if is_find else (choice, arguments) == ("required", {})
            )
    result = {"role": "tool", "tool_call_id": call["id"], "content": "a den"}
    assert reply_of(service, messages=[*HELLO, message, result], tools=[TOOL], max_tokens=2)


def test_a_template_with_no_json_in_its_calls_is_named(service_with):
    with pytest.raises(ApiError, match="other than JSON"):
        reply_of(service_with(SHAPES["qwen3.5"]), tools=[TOOL])


def test_reasoning_comes_apart_and_the_schema_holds_after_it(service_with):
    service = service_with(TEMPLATES["thinker"])
    end = service._model.tokenizer.encode("</think>")
    reply = reply_of(service, response_format=AS_PET, logit_bias={end[0]: 2}, n=4, temperature=2)
    for choice in reply["choices"]:
        assert Pet.model_validate_json(choice["message"]["content"])
    assert any(choice["message"].get("reasoning_content") for choice in reply["choices"])
    closed = reply_of(service, chat_template_kwargs={"enable_thinking": False}, max_tokens=5)
    assert "reasoning_content" not in closed["choices"][0]["message"]
    assert closed["usage"]["prompt_tokens"] > reply["usage"]["prompt_tokens"]


CALL = '<tool_call>\n{"name": "find", "arguments": {"animal": "owl"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>\nHm <b.\n</think>\n\nOne moment.\n{CALL}\n{CALL}", "Hm <b.", "One moment.", 2),
        ("  <think>cut </thi", "cut </thi", "", 0),
        (" a <think> b <tool ", "", " a <think> b <tool ", 0),
        (f"See {CALL[:30]}", "", f"See {CALL[:30]}", 0),
        (CALL.replace("find", "harm"), "", CALL.replace("find", "harm"), 0),
    ],
)
def test_an_answer_only_grows_as_it_is_streamed(text, reasoning, content, calls):
    form = CallForm(
        '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", frozenset(), 0
    )
    reader = AnswerReader(False, form, frozenset(["find"]))
    whole = reader.parts(text, is_whole=True)
    assert (whole.reasoning, whole.content, len(whole.calls)) == (reasoning, content, calls)
    for end in range(len(text) + 1):
        part = reader.parts(text[:end], is_whole=False)
        assert reasoning.startswith(part.reasoning) and content.startswith(part.content)


def tool_talks():
    rng = random.Random(0)
    for _ in range(2000):  # too many to learn by heart, so the result has to be copied
        animal, home = rng.choice(list(HOMES)), rng.choice(list(HOMES.values()))
        question = exchange(animal, rng.randrange(100))[0]
        call = {"function": {"name": "find", "arguments": {"animal": animal}}}
        yield {
            "tools": [TOOL],
            "messages": [
                question,
                {"role": "assistant", "reasoning_content": "I look.", "tool_calls": [call]},
                {"role": "tool", "content": home},
                {"role": "assistant", "content": f"It lives in {home}."},
            ],
        }
        card = {"name": "Hoot", "kind": rng.choice(["owl", "fox"]), "legs": 2, "tricks": [True]}
        turns = [f"{rng.randrange(100)}. Describe the {card['kind']}.", json.dumps(card)]
        yield dict(zip(("prompt", "completion"), turns, strict=True))


@pytest.mark.slow
def test_the_real_client_parses_and_calls_a_tool_of_a_model_trained_here(tmp_path):
    talks = list(tool_talks())
    for name, some in (("tools", talks[::2]), ("cards", talks[1::2])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, some)))
    flags = [*QUICK, "--d-model", 64, "--n-layers", 2, "--seq-len", 256, "--rope-scale", 1]
    flags += ["--source", "tools.jsonl", "--source", "cards.jsonl", "--vocab-size", 420]
    clanker("launch", *flags, "--recipe", "causal", "--steps", 600, cwd=tmp_path).ok()
    with serving(tmp_path / "checkpoints/tiny") as client:
        chat, asked = client.chat.completions, {"model": "", "temperature": 0}
        question = [{"role": "user", "content": "7. Describe the fox."}]
        pet = chat.parse(**asked, messages=question, response_format=Pet).choices[0].message.parsed
        assert pet == Pet(name="Hoot", kind="fox", legs=2, tricks=[True])

        messages, asked = exchange("carp")[:1], asked | {"tools": [TOOL]}
        message = chat.create(**asked, messages=messages).choices[0].message
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**asked, messages=messages, stream=True):
            state.handle_chunk(chunk)
        for each in (message, state.get_final_completion().choices[0].message):
            (call,) = each.tool_calls
            assert (call.function.name, call.function.arguments) == ("find", '{"animal": "carp"}')
            assert each.reasoning_content == "I look." and not each.content
        for home in HOMES.values():
            result = {"role": "tool", "tool_call_id": call.id, "content": home}
            answer = chat.create(**asked, messages=[*messages, message, result]).choices[0]
            assert (answer.message.content, answer.finish_reason) == (
                f"It lives in {home}.",
                "stop",
            )
