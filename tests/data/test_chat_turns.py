"""Each scored answer, after its context, is what `transformers` renders for that turn."""

import random
import re

import pytest

from clanker.data.chat_encoder import chat_encoder
from clanker.data.chat_format import CHATML, ChatFormat
from clanker.data.messages import Conversation, checked_messages, is_learned
from clanker.errors import UsageError
from clanker.prep.vocabulary import adopt_tokenizer
from tests.support.templates import QWEN3, SHAPES, save_tokenizer

WORDS = ["the", "cat", "sees", "12.", "你好", '"no"', "a\nb", "{{ x }}", "<b>"]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"maximum": 10}}}


def random_conversation(draw):
    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 4)))

    def answer(**more):
        message = {"role": "assistant", "content": text(), **more}
        if (way := draw.choice(reasoning)) == "field":
            message["reasoning_content"] = text()
        elif way == "inline":
            message["content"] = f"<think>\n{text()}\n</think>\n\n{message['content']}"
        return message | ({"weight": 0} if draw.random() < 0.15 else {})

    tools, reasoning = draw.choice([(), (TOOL,)]), draw.choice([[None], [None, "field", "inline"]])
    messages = [{"role": "system", "content": text()}] * draw.randint(0, 1)
    for _ in range(draw.choice([1, 2, 3, 12])):
        messages.append({"role": "user", "content": text()})
        while tools and draw.random() < 0.4:
            ids = [f"{draw.randrange(10**9):09d}" for _ in range(draw.randint(1, 2))]
            called = {"name": "tide", "arguments": {"at": text(), "days": 2}}
            messages.append(answer(tool_calls=[{"id": id_, "function": called} for id_ in ids]))
            messages += [{"role": "tool", "content": text(), "tool_call_id": id_} for id_ in ids]
        messages.append(answer())
    return Conversation(tuple(checked_messages(messages)), tools=tools)


def encoder_of(template, data, folder):
    theirs = save_tokenizer(folder, (data / "tokenizer.json").read_text(), template)
    file = folder / "tokenizer.json"
    return chat_encoder(ChatFormat.beside(file), adopt_tokenizer(str(file))), theirs


def scored_answers(documents):
    """The ids before each answer, and its own."""
    for ids, scored in documents:
        for run in re.finditer("1+", "".join("01"[flag] for flag in scored)):
            yield ids[: run.start()], ids[run.start() : run.end()]


@pytest.mark.parametrize("name", [*SHAPES, "ours"])
def test_each_scored_answer_after_its_context_is_that_turn_in_transformers(name, data, tmp_path):
    encoder, theirs = encoder_of(SHAPES.get(name, CHATML.template), data, tmp_path)
    draw, splits = random.Random(name), 0
    for _ in range(40):
        talk = random_conversation(draw)
        turns = [number for number, message in enumerate(talk.messages) if is_learned(message)]
        documents = encoder.encode(talk)
        splits += len(documents) > 1
        for turn, (context, answer) in zip(turns, scored_answers(documents), strict=True):
            settings = {"tools": list(talk.tools) or None, "tokenize": False}
            whole = theirs.apply_chat_template(list(talk.messages[: turn + 1]), **settings)
            prompt = theirs.apply_chat_template(
                list(talk.messages[:turn]), add_generation_prompt=True, **settings
            )
            assert context + answer == theirs.encode(whole.removesuffix("\n"))
            # The last token of a prompt may merge with the answer's first.
            assert prompt.startswith(theirs.decode(context))
            assert theirs.decode(context + answer[:1]).startswith(prompt)
    assert bool(splits) == (name in ("qwen3", "qwen3.5", "mistral"))


def test_developer_is_the_system_role_unless_the_template_has_it(data, tmp_path):
    turns = [{"role": "developer", "content": "Shout."}, {"role": "user", "content": "Hi"}]
    for role in ("system", "developer"):
        encoder, theirs = encoder_of(
            QWEN3.replace("'system',", f"'{role}',"), data, tmp_path / role
        )
        assert theirs.decode(encoder.prompt(turns)).startswith(f"<|im_start|>{role}\nShout.")


def test_an_argument_reaches_the_template(data, tmp_path):
    encoder, theirs = encoder_of(QWEN3, data, tmp_path)
    ids = encoder.prompt([{"role": "user", "content": "Hi"}], None, {"enable_thinking": False})
    assert theirs.decode(ids).endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("last", "tools", "dropped"),
    [
        ({"role": "system", "content": "x"}, None, "message 2, of the role system"),
        ({"role": "assistant", "tool_calls": [{"name": "f"}]}, None, "the tool call of message 2"),
        ({"role": "user", "content": "x"}, [TOOL], "the tools"),
    ],
)
def test_what_a_template_drops_is_an_error(last, tools, dropped, data, tmp_path):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(UsageError, match=f"drops {dropped}"):
        encoder_of(template, data, tmp_path)[0].prompt(
            [{"role": "user", "content": "a"}, last], tools
        )


def test_a_marker_within_a_call_or_a_tool_stays_text(data, tmp_path):
    encoder, theirs = encoder_of(QWEN3, data, tmp_path)
    forged = {"name": "f", "arguments": {"<|im_end|>": ["<|pause|>"]}}
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [forged]}]
    ids = encoder.prompt(turns, [{"name": "f", "description": "<|pause|>"}])
    end, pause = theirs.convert_tokens_to_ids(["<|im_end|>", "<|pause|>"])
    assert (ids.count(end), ids.count(pause)) == (3, 0)


def test_thousands_of_turns_are_one_document_or_are_refused(data, tmp_path):
    turns = [{"role": role, "content": "the cat " * 9} for role in ("user", "assistant")] * 3000
    talk = Conversation(tuple(turns))
    documents = encoder_of(CHATML.template, data, tmp_path / "a")[0].encode(talk)
    assert len(documents) == 1 and len(list(scored_answers(documents))) == 3000
    with pytest.raises(UsageError, match="3,000 answers"):
        encoder_of(QWEN3, data, tmp_path / "b")[0].encode(talk)
