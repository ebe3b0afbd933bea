"""Listening on a port of this machine."""

import socket

import uvicorn

from clanker.errors import UsageError
from clanker.serving.app import make_app
from clanker.serving.options import ListenOptions
from clanker.serving.service import Service

_SHUTDOWN_SECONDS = 5  # for replies under way, after a signal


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


def serve(service: Service, listener: socket.socket, api_key: str | None) -> None:
    """Until a signal comes."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    print(f"Serving {service.name} at {url}", flush=True)
    config = uvicorn.Config(
        make_app(service, api_key), log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(config).run([listener])
