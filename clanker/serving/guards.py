"""What stands around the routes: who may call a server that has no key, and its last moments."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clanker.serving.errors import ApiError, shutting_down
from clanker.serving.options import is_loopback


class OnlyOwnOrigin:
    """Any web page can make a browser call loopback, also by a name that it points there."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app, self._origins = app, set(allowed)
        self._hosts = {urlsplit(origin).hostname for origin in allowed} - {None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_checked = scope["type"] == "http" and "*" not in self._origins
        if is_checked and (stranger := self._stranger(Headers(scope=scope))):
            message = (
                f"This server has no key, so it does not answer {stranger[:200]}. To allow that, "
                "start it with --allow-origin and that address, or with a key."
            )
            await JSONResponse(ApiError(403, message).body, 403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _stranger(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = None
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname
        if not name or not (is_loopback(name) or name in self._hosts):
            return f"at the address http://{host}"
        if origin is not None and origin.lower() not in (f"http://{host}", *self._origins):
            return f"the page {origin}"
        return None


class QuietCancellation:
    """A shutdown cancels what is left after its grace time, such as a body that never arrives."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if not has_begun:
                await JSONResponse(shutting_down().body, 503)(scope, receive, send)
