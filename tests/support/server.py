"""`clanker serve` as a real process, and requests to it."""

import http.client
import json
import re
import signal
import urllib.request
from contextlib import contextmanager

import openai

from tests.support.commands import Command, wait_for

KEY = "a key"


def address_of(command):
    found = wait_for(
        lambda: re.search(r"http://\S+", command.out) or not command.process.is_alive()
    )
    assert found is not True, command.err
    return found[0]


@contextmanager
def serving(run, *flags, hook="", key=KEY):
    command = Command("serve", run, "--port", 0, *flags, hook=hook, env={"CLANKER_API_KEY": key})
    try:
        settings = {"api_key": KEY, "max_retries": 0, "timeout": 120}
        with openai.OpenAI(base_url=address_of(command), **settings) as client:
            client.command = command
            yield client
    finally:
        if command.process.is_alive():
            command.send(signal.SIGTERM)
        result = command.wait()
    assert result.code == 128 + signal.SIGTERM and "Traceback" not in result.err, result.err
    assert KEY not in result.err


def load_of(client):
    url, headers = (
        f"http://127.0.0.1:{client.base_url.port}/health",
        {"Authorization": f"Bearer {KEY}"},
    )
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
        return json.load(reply)


def post(client, body, path="/v1/completions", **headers):
    """The connection, with its request sent."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, content, {"Authorization": f"Bearer {KEY}", **headers})
    return connection
