"""The server under bad bodies, foreign pages and a signal."""

import http.client
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.bad_bodies import LARGE_BODIES, mutated_body
from tests.support.commands import before_call, clanker, wait_for
from tests.support.server import load_of, post, serving

STEP = "clanker.model:Runner.step"


def status_of(connection):
    reply = connection.getresponse()
    content = reply.read()
    assert reply.status == 200 or set(json.loads(content)) == {"error"}
    return reply.status


@pytest.mark.parametrize("model", ["chat_run", "trained"])
def test_no_body_gets_a_500(request, model):
    with serving(request.getfixturevalue(model)) as client:
        rng, statuses = random.Random(0), []
        for path, body in (mutated_body(rng) for _ in range(250)):
            statuses.append(status_of(post(client, body, path)))
            assert statuses[-1] in (200, 400), body
        assert 20 < statuses.count(200) < 230


def test_a_large_body_is_refused_before_it_is_validated_or_encoded(chat_run):
    def never_on_much(function, argument):
        return before_call(function, f"assert len(str({argument})) < 100_000")

    hook = never_on_much("clanker.data.tokenizer:Tokenizer.encode_with_markers", "args[1]")
    hook += never_on_much("clanker.data.chat_encoder:ChatEncoder.prompt", "args[1:]")
    with serving(chat_run, hook=hook) as client:
        for name, make in LARGE_BODIES.items():
            path, body = make()
            assert status_of(post(client, body, path)) == 400, name


def test_health_answers_while_a_request_is_being_read(chat_run, tmp_path):
    begun, gate = tmp_path / "begun", tmp_path / "gate"
    body = f"Path({str(begun)!r}).touch()\nwhile not Path({str(gate)!r}).exists(): time.sleep(0.01)"
    with serving(
        chat_run, hook=before_call("clanker.serving.protocol:_small_object", body)
    ) as client:
        waiting = post(client, {"prompt": "It"})
        wait_for(begun.exists)
        assert load_of(client) == {"active": 0, "waiting": 0}
        gate.touch()
        assert status_of(waiting) == 200


def test_a_server_without_a_key_answers_only_its_own_pages(chat_run):
    with serving(chat_run, "--allow-origin", "HTTP://Friend.example:3000/", key="") as client:
        own, friend = f"localhost:{client.base_url.port}", "http://friend.example:3000"
        for status, headers in [
            (200, {}),
            (200, {"Host": own, "Origin": f"http://{own}"}),
            (200, {"Origin": friend}),
            (200, {"Host": "friend.example"}),
            (403, {"Origin": "http://other.example"}),
            (403, {"Origin": "http://localhost:1"}),
            (403, {"Origin": "null"}),
            (403, {"Host": "other.example", "Origin": "http://other.example"}),
            (403, {"Host": "127.0.0.1.other.example"}),
        ]:
            assert status_of(post(client, {"prompt": "It"}, **headers)) == status, headers
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
        asking = {"Origin": friend, "Access-Control-Request-Method": "POST"}
        connection.request("OPTIONS", "/v1/completions", headers=asking)
        assert connection.getresponse().headers["Access-Control-Allow-Origin"] == friend
    clanker("serve", chat_run, "--allow-origin", "localhost:3000").refused("http://localhost:3000")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("grace", [0, 600])
def test_a_signal_lets_replies_finish_or_ends_each_with_an_error(chat_run, tmp_path, grace):
    gate = tmp_path / "gate"
    hook = before_call(STEP, f"while not Path({str(gate)!r}).exists(): time.sleep(0.01)")
    with (
        serving(chat_run, "--grace-seconds", grace, hook=hook) as client,
        ThreadPoolExecutor() as pool,
    ):
        asked = {"model": "", "prompt": "It"}
        replies = [
            pool.submit(client.completions.create, **asked),
            pool.submit(lambda: list(client.completions.create(**asked, stream=True))),
        ]
        unsent = None if grace else post(client, b"{", **{"Content-Length": "9"})
        wait_for(lambda: sum(load_of(client).values()) == 2)
        client.command.send(signal.SIGTERM)
        wait_for(lambda: not is_listening(client.base_url.port))
        for reply in () if grace else replies:
            with pytest.raises(openai.APIError, match="shutting down"):
                reply.result()
        gate.touch()
        assert all(reply.result() for reply in replies) if grace else status_of(unsent) == 503
        client.command.wait()
