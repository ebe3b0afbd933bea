"""Modal's objects in the shapes that the rest of `clanker.cloud` asks for."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import modal
from grpclib.exceptions import GRPCError, StreamTerminatedError
from modal import exception as modal_errors

from clanker.cloud.calls import (
    BillingError,
    CallCancelledError,
    CallLostError,
    CloudUnavailableError,
    billing_error,
    retry_during_outage,
)
from clanker.cloud.deployment import DEPLOY_AGAIN
from clanker.cloud.endpoint import ENDPOINT_VARIABLE, Endpoint
from clanker.console.log import log
from clanker.errors import ClankerError, UsageError, summary_of
from clanker.planning.modal_hardware import Hardware
from clanker.serialization.tables import Table, to_table

_OUTAGES = (
    modal_errors.ConnectionError,
    modal_errors.InternalError,
    modal_errors.ResourceExhaustedError,
    modal_errors.ServiceError,
    ConnectionError,  # these two come from streams, which the client does not retry at all
    StreamTerminatedError,
)
# grpclib misses one of these on a connection that has just closed, and the client passes that on.
_ATTRIBUTES_OF_A_CONNECTION = ("_transport", "_write_appdata")
_LONGEST_OUTAGE_SECONDS = 60.0
_WEB_TIMEOUT_SECONDS = 900  # for loading the model, and for one request
_MOST_CONCURRENT_INPUTS = 1000


@contextmanager
def asking_modal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, modal_errors.Error) and (refusal := billing_error(str(error))):
            raise refusal from None
        dropped = isinstance(error, AttributeError) and error.name in _ATTRIBUTES_OF_A_CONNECTION
        if dropped or isinstance(error, _OUTAGES):
            raise CloudUnavailableError(f"Modal does not answer ({summary_of(error)}).") from None
        raise


def _ask(action: Callable[[], Any]) -> Any:
    """For the laptop's requests, which are all safe to repeat."""
    try:
        return retry_during_outage(asking_modal()(action), _LONGEST_OUTAGE_SECONDS)
    except modal_errors.AuthError as error:
        raise UsageError(
            f"Modal does not know this machine. Run `modal setup`. ({error})"
        ) from None


def is_on_laptop() -> bool:
    return modal.is_local()


def todays_rates() -> dict[str, float]:
    """The workspace's prices. Empty if Modal does not report them, for whatever reason."""
    try:
        rates = modal.Workspace.from_context().billing.rates()
        return {name: float(dollars) for name, dollars in rates.items()}
    except Exception as error:
        log.debug("Modal does not report its prices (%s).", summary_of(error))
        return {}


def declare_gpu(app_name: str, gpu: str) -> str:
    """Run an app that declares this GPU, if any. Returns the words of Modal's refusal, if any."""
    image = modal.Image.debian_slim(python_version="3.11")  # the first layer of the real image
    app = modal.App(app_name, image=image, include_source=False)
    app.function(gpu=gpu or None)(_never_called)
    try:
        with app.run():
            return ""
    except modal_errors.Error as error:
        return str(error)


def _never_called() -> None:
    """Modal judges a function's GPU when the function is declared."""


@dataclass(frozen=True)
class ModalStore:
    entries: modal.Dict

    @classmethod
    def named(cls, name: str) -> "ModalStore":
        return cls(modal.Dict.from_name(name, create_if_missing=True))

    @asking_modal()
    def get(self, key: str) -> Any:
        return self.entries.get(key)

    @asking_modal()
    def put(self, key: str, value: Any, *, skip_if_exists: bool = False) -> bool:
        return self.entries.put(key, value, skip_if_exists=skip_if_exists)

    @asking_modal()
    def items(self) -> list[tuple[str, Any]]:
        return list(self.entries.items())


@dataclass(frozen=True)
class ModalVolume:
    volume: modal.Volume
    version: int  # that it gets if it is new

    @asking_modal()
    def commit(self) -> None:
        self.volume.commit()

    @asking_modal()
    def reload(self) -> None:
        self.volume.reload()

    def create_if_missing(self) -> None:
        """Naming a version where the volume is mounted would refuse one that has the other."""
        name = str(self.volume.name)
        try:
            _ask(lambda: modal.Volume.from_name(name).hydrate())
        except modal_errors.NotFoundError:
            _ask(
                lambda: modal.Volume.objects.create(name, version=self.version, allow_existing=True)
            )

    def names(self, folder: str) -> list[str]:
        try:
            entries = _ask(lambda: self.volume.listdir(folder))
        except (modal_errors.NotFoundError, FileNotFoundError):
            return []
        return [PurePosixPath(entry.path).name for entry in entries]

    def chunks(self, path: str) -> Iterator[bytes]:
        def begin() -> Iterator[bytes]:
            rest = self.volume.read_file(path)
            return itertools.chain([next(rest, b"")], rest)

        yield from _ask(begin)

    def upload(self, files: dict[str, Path]) -> None:
        def send() -> None:
            with self.volume.batch_upload(force=True) as batch:
                for there, here in files.items():
                    batch.put_file(here, there)

        _ask(send)

    def remove(self, folder: str) -> None:
        _ask(lambda: self.volume.remove_file(folder, recursive=True))


@dataclass(frozen=True)
class ModalCalls:
    functions: Mapping[str, Any]
    cancellation: type[BaseException] = modal_errors.InputCancellation

    @asking_modal()
    def spawn(
        self,
        function: str,
        *arguments: object,
        hardware: Hardware | None = None,
        timeout: int | None = None,
        secret: str | None = None,
    ) -> str:
        options: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
        if hardware is not None:
            options |= _resources(hardware)
        if secret is not None:
            options["secrets"] = [find_secret(secret)]
        chosen = self.functions[function]
        return (chosen.with_options(**options) if options else chosen).spawn(*arguments).object_id

    def result(self, call: str, seconds: float | None) -> Table | None:
        """Only what Modal says of the call counts as its end. A request that fails does not."""
        try:
            with asking_modal():
                return modal.FunctionCall.from_id(call).get(seconds)
        except (BillingError, CloudUnavailableError, modal_errors.ClientClosed):
            raise
        except Exception as error:  # also whatever the call itself raised
            if type(error) in (TimeoutError, modal_errors.TimeoutError) and not error.args:
                return None
            raise _as_call_error(error) from None

    @asking_modal()
    def cancel(self, call: str) -> None:
        modal.FunctionCall.from_id(call).cancel(terminate_containers=True)

    def current(self) -> str:
        return str(modal.current_function_call_id())


def _as_call_error(error: Exception) -> Exception:
    if isinstance(error, ClankerError):
        return CallLostError(str(error))
    if isinstance(error, GRPCError) and not isinstance(error, modal_errors.NotFoundError):
        return CloudUnavailableError(f"Modal does not report a call's state ({summary_of(error)}).")
    # The container reports a cancellation with no words, and the server with these.
    words = str(error).lower()
    if type(error) is modal_errors.RemoteError and (not words or "cancelled" in words):
        return CallCancelledError("The call was cancelled.")
    return CallLostError(f"Modal reports: {summary_of(error)}")


def find_secret(name: str) -> modal.Secret:
    try:
        return _ask(lambda: modal.Secret.from_name(name).hydrate())
    except (modal_errors.NotFoundError, modal_errors.InvalidError):
        raise UsageError(
            f"Modal has no secret {name}. Make it with `modal secret create {name} HF_TOKEN=...`."
        ) from None


def deployed_calls(app_name: str) -> ModalCalls:
    """The deployed app's functions for chains."""

    def find(name: str, if_missing: str) -> Any:
        try:
            return _ask(lambda: modal.Function.from_name(app_name, name).hydrate())
        except modal_errors.NotFoundError:
            raise UsageError(if_missing) from None

    tick = find("tick", "A chain needs the schedule: run `modal deploy modal_app.py`.")
    return ModalCalls({"tick": tick, "check_chain": find("check_chain", DEPLOY_AGAIN)})


@dataclass(frozen=True)
class WebFunction:
    """A function of modal_app.py that returns an ASGI app, and what its containers are made of."""

    function: Callable[[], Any]
    image: modal.Image
    volumes: Mapping[Any, Any]
    environment: Mapping[str, str | None]

    def deploy(self, app_name: str, endpoint: Endpoint) -> str:
        """Returns its URL. There is one container at most, and none while no request comes."""
        task = {ENDPOINT_VARIABLE: json.dumps(to_table(endpoint))}
        secrets = [modal.Secret.from_dict({**self.environment, **task})]
        if endpoint.secret is not None:
            secrets.append(find_secret(endpoint.secret))  # a later secret's variables win
        app = modal.App(app_name, image=self.image, volumes={**self.volumes}, secrets=secrets)
        web = modal.asgi_app(requires_proxy_auth=True)(self.function)
        deployed: Any = app.function(
            **_resources(endpoint.hardware),
            max_containers=1,
            scaledown_window=endpoint.idle_seconds,
            timeout=_WEB_TIMEOUT_SECONDS,
        )(modal.concurrent(max_inputs=min(endpoint.most_requests, _MOST_CONCURRENT_INPUTS))(web))
        with asking_modal():
            app.deploy()
        return str(deployed.get_web_url())


def _resources(hardware: Hardware) -> dict[str, Any]:
    return {"gpu": hardware.gpu, "cpu": hardware.cores, "memory": hardware.memory_gib * 1024}
