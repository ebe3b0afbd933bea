"""What the functions of modal_app.py do: each joins Modal's objects to the code that decides."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from clanker import _STARTED
from clanker.cli.main import explain_errors, set_up_streams
from clanker.cloud import chains, container, deployment, verbs
from clanker.cloud.adapter import (
    ModalCalls,
    ModalStore,
    ModalVolume,
    WebFunction,
    is_on_laptop,
    todays_rates,
)
from clanker.cloud.calls import SessionFailedError
from clanker.cloud.endpoint import ENDPOINT_VARIABLE, AsgiApp, Endpoint, make_endpoint_app
from clanker.cloud.laptop import Laptop
from clanker.cloud.request import ModalRequest
from clanker.cloud.services import CloudServices
from clanker.cloud.store import LEASE_SECONDS
from clanker.errors import ClankerError, UsageError, summary_of
from clanker.planning.modal_hardware import Hardware
from clanker.serialization.tables import Table, from_table


@dataclass(frozen=True)
class Cloud:
    app_name: str
    root: PurePosixPath
    data: ModalVolume
    runs: ModalVolume
    functions: dict[str, Any]
    web_function: WebFunction

    @property
    def services(self) -> CloudServices:
        return CloudServices(
            Path(self.root),
            self.data,
            self.runs,
            ModalStore.named(f"{self.app_name}-board"),  # as existing deployments name it
            ModalStore.named(f"{self.app_name}-chains"),
            ModalCalls(self.functions),
            lease_seconds=float(os.environ.get("CLANKER_LEASE_SECONDS") or LEASE_SECONDS),
            app_name=self.app_name,
            started=_STARTED,
            ask_rates=todays_rates,
        )

    def before_building(self, app_file: str) -> None:
        """`modal run` builds the image before it calls the entrypoint, and keeps --help to itself.

        So options and the right to a GPU are checked here, while the file is imported, and a verb
        that needs no image is carried out here too.
        """
        names = [Path(argument.partition("::")[0]).name for argument in sys.argv]
        place = names.index(Path(app_file).name) if Path(app_file).name in names else 0
        if not is_on_laptop() or not place:
            return
        arguments, entrypoint = sys.argv[place + 1 :], sys.argv[place].partition("::")[2]
        runs_main = "run" in sys.argv[:place] and entrypoint in ("", "main")

        def act() -> None:
            action = verbs.parse(arguments, self.root) if runs_main else None
            if isinstance(action, int):
                sys.exit(action)
            if isinstance(action, verbs.GpuAction):
                self._laptop().check_gpu(action.gpu)
            for volume in (self.data, self.runs):
                volume.create_if_missing()
            if action is not None and not verbs.needs_image(arguments):
                sys.exit(action(self._laptop()))

        _exit_on_error(act)

    def main(self, arguments: Sequence[str]) -> None:
        def act() -> int | None:
            action = verbs.parse(arguments, self.root)
            return action(self._laptop()) if callable(action) else action

        _exit_on_error(act, pass_interrupt_on=True)

    def carry_out(self, job: Callable[..., Table], request: Table, *rest: object) -> Table:
        """A part of a session, in its container."""
        read = partial(from_table, ModalRequest, request, "The request")
        return _remotely(lambda: job(self.services, read(), *rest))

    def use_model(self, task: Table) -> Table:
        job = container.push if task["arguments"][0] == "push" else container.use_model
        hardware = from_table(Hardware, task["hardware"], "The task")
        return _remotely(lambda: job(self.services, task["run"], task["arguments"], hardware))

    def check_chain(self, digest: str, chain: Table) -> Table:
        return _remotely(lambda: deployment.check_chain(self.services, digest, chain))

    def serve(self) -> AsgiApp:
        set_up_streams()
        endpoint = from_table(Endpoint, json.loads(os.environ[ENDPOINT_VARIABLE]), "The endpoint")
        return make_endpoint_app(self.services, endpoint)

    def tick(self) -> None:
        set_up_streams()
        chains.tick(self.services, datetime.now(chains.UTC))

    def _laptop(self) -> Laptop:
        detached = bool({"-d", "--detach"} & set(sys.argv))
        return Laptop(self.services, self.web_function, detached)


def _remotely(action: Callable[[], Table]) -> Table:
    """A refusal is a result. Other errors leave as ours, lest a caller take one for an outage."""
    set_up_streams()
    try:
        return action()
    except UsageError as error:
        print(error, file=sys.stderr)
        return {"code": error.exit_code, "error": str(error)}
    except ClankerError as error:
        raise SessionFailedError(str(error)) from None
    except Exception as error:
        traceback.print_exc()
        raise SessionFailedError(summary_of(error)) from None


def _exit_on_error(action: Callable[[], int | None], *, pass_interrupt_on: bool = False) -> None:
    """Modal's command keeps a detached app, and says so, when it sees the interrupt itself."""
    interrupts = []

    def act() -> int | None:
        try:
            return action()
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            raise

    set_up_streams()
    code = explain_errors(act)
    if interrupts and pass_interrupt_on:
        raise interrupts[0]
    if code:
        sys.exit(code)
