"""The verb `serve`: a run behind the app of `clanker serve`, as a deployed app of its own.

Modal checks a request's proxy token before it starts a container, so no stranger can start the GPU.
"""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from clanker.cloud.compile_cache import use_compile_cache
from clanker.cloud.container import open_bill, repeat_in_background
from clanker.cloud.services import CloudServices
from clanker.console.log import log, redact
from clanker.errors import ClankerError, summary_of
from clanker.inference.options import SamplingOptions
from clanker.options import parse_arguments
from clanker.planning.modal_hardware import Hardware
from clanker.run_folder.run import shortened
from clanker.serving.options import CapacityOptions

AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]

ENDPOINT_VARIABLE = "_CLANKER_ENDPOINT"  # holds the `Endpoint`, in its containers
_LONGEST_APP_NAME = 63


@dataclass(frozen=True)
class ModelOptions:
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)


@dataclass(frozen=True)
class Endpoint:
    run: str
    arguments: tuple[str, ...]  # of `ModelOptions`
    hardware: Hardware
    idle_seconds: int
    secret: str | None = None

    @property
    def options(self) -> ModelOptions:
        return parse_arguments(ModelOptions, self.arguments)

    @property
    def most_requests(self) -> int:
        """At once. Modal holds back any more, and the server would refuse them."""
        capacity = self.options.capacity
        return capacity.max_batch + capacity.max_queue

    def app_name(self, training_app: str) -> str:
        return shortened(f"{training_app}-serve-{self.run}", _LONGEST_APP_NAME)

    def describe(self, url: str, training_app: str, dollars_per_hour: float) -> str:
        return (
            f"{self.run} is served at {url}/v1\n"
            f"A request starts the {self.hardware.gpu}, at ${dollars_per_hour:.2f} "
            f"an hour, and it stops {self.idle_seconds} s after the last one.\n"
            "Make a token with `modal workspace proxy-tokens create`. Its two parts, joined as "
            "wk-....ws-..., are the API key.\n"
            f"To take it down: modal app stop {self.app_name(training_app)}"
        )


def make_endpoint_app(services: CloudServices, endpoint: Endpoint) -> AsgiApp:
    """In the container. It never raises, since Modal would start new GPUs without end."""
    try:
        bill = open_bill(services, endpoint.run, endpoint.hardware)
        repeat_in_background(bill.update, bill.beat_seconds)
        return _load(services, endpoint)
    except Exception as error:
        cause = str(error) if isinstance(error, ClankerError) else summary_of(error)
        message = redact(services.with_volume_names(cause))
        log.error("%s cannot be served. %s", endpoint.run, message)
        return _failing_app(f"The model cannot be loaded. {message}")


def _load(services: CloudServices, endpoint: Endpoint) -> AsgiApp:
    from clanker.inference.loaded_model import LoadedModel
    from clanker.model_loading.files import open_model
    from clanker.serving.app import make_app
    from clanker.serving.service import Service

    os.environ.update(use_compile_cache(services.runs_root, endpoint.hardware.gpu or ""))
    model = LoadedModel(open_model(str(services.folder(endpoint.run).path)), None)
    service = Service(model, endpoint.options.sampling, endpoint.options.capacity)
    return make_app(service, api_key=None)


def _failing_app(message: str) -> AsgiApp:
    body = json.dumps({"error": {"message": message, "type": "server_error"}}).encode()
    headers = [(b"content-type", b"application/json"), (b"x-should-retry", b"false")]

    async def answer(scope: Any, _receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 500, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return answer
