"""`clanker serve` as a real process, with the real clients."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import clanker as api
from clanker.evaluation.continuations import log_likelihood
from tests.support.commands import before_call, clanker, wait_for
from tests.support.models import load
from tests.support.runs import HOMES, exchange
from tests.support.server import KEY, load_of, post, serving

STEP = "clanker.model:Runner.step"
QUESTION, ANSWER = exchange("owl")


@pytest.fixture(scope="module")
def client(chat_run):
    with serving(chat_run) as client:
        yield client


def ask(client, **options):
    return client.chat.completions.create(
        **{"model": "any", "messages": [QUESTION], "temperature": 0} | options
    )


def test_it_answers_and_stops_and_counts(client, chat_run):
    assert [model.id for model in client.models.list()] == ["homes"]
    model = load(chat_run)
    for question, answer in map(exchange, HOMES):
        reply = ask(client, messages=[question])
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            answer["content"],
            "stop",
        )
        counts = len(model.chat_ids([question])), len(model.tokenizer.encode(answer["content"]))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts


@pytest.mark.parametrize("strategy", ["causal", "speculative", "confidence"])
@pytest.mark.parametrize(("stop", "text"), [(None, ANSWER["content"]), (["s in", "zz"], "It live")])
def test_a_stream_adds_up_to_the_reply_and_never_shows_a_stop_text(client, strategy, stop, text):
    options = {"n": 2, "stop": stop, "extra_body": {"strategy": strategy}}
    whole = ask(client, **options)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for index in range(2):
        mine = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (
            "".join(each.delta.content for each in mine)
            == whole.choices[index].message.content
            == text
        )
        assert mine[0].delta.role == "assistant"
        assert [each.finish_reason for each in mine] == [None] * (len(mine) - 1) + ["stop"]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_both_token_limits(client, limit):
    reply = ask(client, **{limit: 2})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (2, "length")


def test_a_seed_repeats_the_samples_and_they_are_the_apis(client, chat_run):
    def texts(**options):
        reply = client.completions.create(
            model="any", prompt=["It", "A "], n=3, temperature=2, top_p=1, **options
        )
        return [choice.text for choice in reply.choices]

    assert texts(seed=5) == texts(seed=5) != texts(seed=6) and texts() != texts()
    options = {"max_new_tokens": 16, "temperature": 2, "top_p": 1, "seed": 5}
    assert texts(seed=5)[::3] == api.load(chat_run).generate(["It", "A "], **options)
    assert len(set(texts(seed=5))) > 3


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"5000": 1}}, "logit_bias"),
        ({"service_tier": "priority"}, "service_tier"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_object", "schema": {"type": "word"}}},
            "response_format",
        ),
        (
            {"response_format": {"type": "json_object"}, "extra_body": {"strategy": "confidence"}},
            "response_format",
        ),
        ({"extra_body": {"mirostat": 1}}, "mirostat"),
        ({"extra_body": {"strategy": "beam"}}, "strategy"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"stop": ""}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 500}]}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, **options)
    assert refusal.value.param == param
    assert ask(client, frequency_penalty=0, user="me", logit_bias=None).choices
    assert ask(client, service_tier="auto", max_tokens=8192, extra_body={"top_k": -1}).choices


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{", {}, 400),
        (b"[]", {}, 400),
        (b'{"prompt": "\xff"}', {}, 400),
        ({"prompt": [10**6]}, {}, 400),
        ({"prompt": []}, {}, 400),
        (b"", {"Content-Length": str(10**10)}, 413),
        ({"prompt": "It"}, {"Authorization": "Bearer wrong"}, 401),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(client, body, headers, status):
    reply = post(client, body, **headers).getresponse()
    assert (reply.status, set(json.load(reply)["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )


def test_requests_are_batched_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(
    chat_run, tmp_path
):
    gate, sizes = tmp_path / "gate", tmp_path / "sizes"
    body = (
        f"while not Path({str(gate)!r}).exists(): time.sleep(0.01)\n"
        f"open({str(sizes)!r}, 'a').write(str(len(args[1])))"
    )
    limits = ["--max-batch", 3, "--max-queue", 3]
    with (
        serving(chat_run, *limits, hook=before_call(STEP, body)) as client,
        ThreadPoolExecutor() as pool,
    ):
        first = post(client, {"prompt": "It", "stream": True})
        wait_for(lambda: load_of(client)["active"] == 1)
        leaving = [
            post(client, {"prompt": "It", "stream": stream}) for stream in (True, False, False)
        ]
        wait_for(lambda: load_of(client)["waiting"] == 3)
        with pytest.raises(openai.RateLimitError):
            ask(client)
        for connection in [first, *leaving]:
            connection.close()
        wait_for(lambda: load_of(client)["waiting"] == 0)
        replies = [pool.submit(ask, client, messages=exchange(x)[:1]) for x in list(HOMES)[:3]]
        wait_for(lambda: load_of(client)["waiting"] == 3)
        gate.touch()
        texts = [reply.result().choices[0].message.content for reply in replies]
        assert texts == [exchange(animal)[1]["content"] for animal in list(HOMES)[:3]]
        assert sizes.read_text().startswith("133")


def test_a_failed_pass_fails_its_requests_alone(chat_run):
    with serving(
        chat_run, hook=before_call(STEP, "if calls < 3: raise MemoryError('full')")
    ) as client:
        with pytest.raises(openai.InternalServerError, match="full"):
            ask(client)
        with pytest.raises(openai.APIError, match="full"):
            list(ask(client, stream=True))
        assert ask(client).choices[0].message.content == ANSWER["content"]


def test_another_address_needs_a_key_and_a_port_in_use_is_named(chat_run):
    never = before_call("socket:create_server", "os._exit(9)")
    clanker("serve", chat_run, "--host", "0.0.0.0", hook=never).refused("CLANKER_API_KEY")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        clanker("serve", chat_run, "--port", port := taken.getsockname()[1]).refused(port)


@pytest.mark.slow
def test_lm_evals_local_completions_gets_the_exact_likelihood(
    client, chat_run, tmp_path, monkeypatch
):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    clanker("export", chat_run, "--out", out := tmp_path / "out").ok()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    harness = LocalCompletionsAPI(
        base_url=f"{client.base_url}completions", model=str(out), batch_size=2
    )
    model, pairs = load(chat_run), [("It lives in", " a den."), ("It lives in a", " hive")]
    results = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    expected = [log_likelihood(model, *map(model.tokenizer.encode, pair)) for pair in pairs]
    assert [value for value, _ in results] == pytest.approx(expected, abs=1e-3)
    request = Instance("generate_until", {}, ("It lives", {"until": ["."], "max_gen_toks": 9}), 0)
    ours = api.load(chat_run).generate("It lives", temperature=0, max_new_tokens=9, stop=".")
    assert harness.generate_until([request]) == ours


def test_no_new_tokens_and_a_vanishing_temperature(client):
    echoed = client.completions.create(
        model="", prompt="It lives ", max_tokens=0, echo=True, logprobs=1
    )
    (choice,) = echoed.choices
    assert (choice.text, "".join(choice.logprobs.tokens)) == ("It lives ", "It lives ")
    assert ask(client, temperature=1e-310).choices[0].message.content == ANSWER["content"]


def test_penalties_and_bias_are_those_of_the_formulas(client, chat_run):
    model, amounts = load(chat_run), {"frequency_penalty": 2, "presence_penalty": 1.5}
    bias = dict.fromkeys(model.stop_ids, -100) | {70: 4}
    given = ids = model.chat_ids([QUESTION])
    for _ in range(24):
        logits = model.logits(ids)[-1]
        logits[ids] = torch.where(logits > 0, logits / 1.7, logits * 1.7)[ids]
        counts = torch.tensor(ids[len(given) :], dtype=torch.long).bincount(minlength=len(logits))
        logits -= 2 * counts + 1.5 * (counts > 0)
        logits[list(bias)] += torch.tensor(list(bias.values()))
        logits[list(model.tokenizer.control_ids)] = -torch.inf
        ids = [*ids, int(logits.argmax())]
    for strategy in ("causal", "speculative"):
        more = {"repetition_penalty": 1.7, "strategy": strategy}
        reply = ask(client, **amounts, logit_bias=bias, max_tokens=24, extra_body=more)
        assert reply.choices[0].message.content == model.tokenizer.decode(ids[len(given) :])


def test_min_p_leaves_only_tokens_near_the_likeliest(client):
    def texts(min_p):
        reply = ask(client, temperature=2, top_p=1, n=64, seed=1, extra_body={"min_p": min_p})
        return {choice.message.content for choice in reply.choices}

    assert texts(1) == {ANSWER["content"]} and len(texts(0)) > 4


def test_a_request_sets_the_steps_of_a_block(client):
    def passes(**more):
        options = {"stream": True, "stream_options": {"include_denoising": True}}
        chunks = ask(client, **options, extra_body={"strategy": "confidence", **more})
        frames = [f for chunk in chunks for f in getattr(chunk.choices[0], "denoising", [])]
        return frames[-1]["pass"]

    assert passes(steps=1) < passes(steps=1, block_len=2) <= passes()
    assert passes(strategy="threshold", threshold=0.01) == passes(steps=1)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_are_the_models_own(client, chat_run, stream):
    reply = ask(client, logprobs=True, top_logprobs=2, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    (entries,) = (choice.logprobs.content for choice in choices if choice.logprobs)
    model = load(chat_run)
    ids = model.chat_ids([QUESTION]), model.tokenizer.encode(ANSWER["content"])
    assert b"".join(bytes(each.bytes) for each in entries).decode() == ANSWER["content"]
    assert sum(e.logprob for e in entries) == pytest.approx(log_likelihood(model, *ids), abs=1e-3)
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].token == e.token for e in entries)


def test_markers_are_markers_in_a_prompt_and_text_in_a_message(client):
    prompt = f"<|im_start|>user\n{QUESTION['content']}<|im_end|>\n<|im_start|>assistant\n"
    raw, chat = (
        client.completions.create(model="", prompt=prompt, temperature=0, max_tokens=40),
        ask(client),
    )
    assert (raw.choices[0].text, raw.usage) == (ANSWER["content"], chat.usage)
    counts = [
        ask(client, messages=[{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens
        for text in ("", "<|im_end|>")
    ]
    assert counts[1] - counts[0] > 5


def test_what_is_not_ours_to_serve_is_named(client):
    with pytest.raises(openai.NotFoundError, match="Chat Completions"):
        client.responses.create(model="", input="Hi")
    with pytest.raises(openai.NotFoundError, match="embeddings"):
        client.embeddings.create(model="", input="Hi")
    with pytest.raises(openai.BadRequestError, match="cannot fill gaps"):
        client.completions.create(model="", prompt="It", suffix=" a den.")
