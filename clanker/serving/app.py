"""The HTTP routes. Whatever goes wrong, the client gets an error in OpenAI's form."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clanker.errors import summary_of
from clanker.serialization.tables import Table
from clanker.serving.errors import ApiError
from clanker.serving.options import MAX_BODY_BYTES
from clanker.serving.protocol import Body
from clanker.serving.replies import Reply, event
from clanker.serving.service import Service

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)

Prepare = Callable[[bytes, Callable[[], None]], tuple[Body, Reply]]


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

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    api = APIRouter(dependencies=[Depends(check_key)])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "clanker",
        "max_model_len": service.context,
        **service.abilities(),
    }
    page = Path(__file__).with_name("page.html").read_bytes()

    @app.get("/")
    async def show_page() -> Response:
        """It holds no secret, and asks for the key itself."""
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @api.get("/health")
    async def health() -> Table:
        return service.scheduler.load()

    @api.get("/v1/models")
    async def models() -> Table:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{_name:path}")
    async def model(_name: str) -> Table:
        return card

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _respond(request, service, service.complete)

    @api.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _respond(request, service, service.chat)

    @api.post("/v1/responses")
    @api.post("/v1/embeddings")
    async def not_ours(request: Request) -> Response:
        message = (
            "This server has neither the Responses API nor embeddings. Use Chat Completions, at "
            "/v1/chat/completions, and for embeddings a model that was trained for them."
        )
        raise ApiError(404, message, code="unsupported_endpoint")

    app.include_router(api)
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
        events = _events(reply, passes(), body.streams("include_usage"))
        return StreamingResponse(events, media_type="text/event-stream")
    async for _ in passes():
        pass
    return Response(await run_in_threadpool(_encoded, reply), media_type="application/json")


def _encoded(reply: Reply) -> str:
    return json.dumps(reply.whole())


async def _events(
    reply: Reply, passes: AsyncIterator[None], with_usage: bool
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
