"""Listening on a port of this machine."""

import asyncio
import math
import socket

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from clanker.errors import UsageError
from clanker.serving.app import make_app
from clanker.serving.guards import OnlyOwnOrigin, QuietCancellation
from clanker.serving.options import ListenOptions
from clanker.serving.service import Service

_LAST_WORDS_SECONDS = 2  # after the grace time, to send each unfinished reply its error


def listen(options: ListenOptions) -> socket.socket:
    """Called before the model loads, so that a port in use is refused at once."""
    host, port = options.host, options.port
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Choose another with --port."
        ) from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(service: Service, listener: socket.socket, options: ListenOptions) -> None:
    """Until a signal comes."""
    app: ASGIApp = make_app(service, options.api_key)
    if options.origins:
        app = CORSMiddleware(app, options.origins, allow_methods=["*"], allow_headers=["*"])
    if not options.api_key:
        app = OnlyOwnOrigin(app, options.origins)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(options.grace_seconds, service.scheduler.abandon)
            await super().shutdown(sockets)

    seconds = math.ceil(options.grace_seconds) + _LAST_WORDS_SECONDS
    config = uvicorn.Config(
        QuietCancellation(app), log_level="warning", timeout_graceful_shutdown=seconds
    )
    Server(config).run([listener])
