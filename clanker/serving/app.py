"""The HTTP routes. Whatever goes wrong, the client gets an error in OpenAI's form."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clanker.errors import summary_of
from clanker.serialization.tables import Table
from clanker.serving.options import MAX_BODY_BYTES
from clanker.serving.protocol import ApiError, Body
from clanker.serving.replies import CompletionReply, event
from clanker.serving.service import Service

Prepare = Callable[[bytes, Callable[[], None]], tuple[Body, CompletionReply]]


def make_app(service: Service, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), (api_key or "").encode())
        if api_key and not (is_right and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.scheduler.close()

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_key)], lifespan=lifespan)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "clanker",
        "max_model_len": service.context,
    }

    @app.get("/health")
    async def health() -> Table:
        return service.scheduler.load()

    @app.get("/v1/models")
    async def models() -> Table:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{_name:path}")
    async def model(_name: str) -> Table:
        return card

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _respond(request, service, service.complete)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _respond(request, service, service.chat)

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
    elif not isinstance(error, ApiError):
        error = ApiError(400 if isinstance(error, ClientDisconnect) else 500, summary_of(error))
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return JSONResponse(error.body, error.status, headers)


async def _read_body(request: Request) -> bytes:
    message = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, message)
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            raise ApiError(413, message)
    return bytes(content)


async def _respond(request: Request, service: Service, prepare: Prepare) -> Response:
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            loop.call_soon_threadsafe(changed.set)

    body, reply = await run_in_threadpool(prepare, await _read_body(request), notify)
    service.scheduler.submit(reply.choices)

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    def free_places(_: object) -> None:
        service.scheduler.cancel(reply.choices)
        changed.set()

    watcher = asyncio.create_task(wait_for_disconnect())
    watcher.add_done_callback(free_places)

    async def passes() -> AsyncIterator[None]:
        """Yields after each pass of the network, until the reply is finished."""
        try:
            is_finished = False
            while not is_finished:
                await changed.wait()
                changed.clear()
                if watcher.done():
                    raise ClientDisconnect
                is_finished = reply.is_finished
                yield
        finally:
            watcher.cancel()

    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        events = _events(reply, passes(), with_usage)
        return StreamingResponse(events, media_type="text/event-stream")
    async for _ in passes():
        pass
    return JSONResponse(reply.whole())


async def _events(
    reply: CompletionReply, passes: AsyncIterator[None], with_usage: bool
) -> AsyncIterator[str]:
    try:
        async for _ in passes:
            if text := "".join(reply.new_events()):
                yield text
    except ApiError as error:
        yield event(error.body)
    except ClientDisconnect:
        pass
    else:
        yield (reply.usage_event() if with_usage else "") + "data: [DONE]\n\n"
