"""What `modal run modal_app.py` does on the laptop: check, print the cost, upload, and wait."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from clanker.cloud import chains
from clanker.cloud.adapter import WebFunction, deployed_calls, find_secret
from clanker.cloud.billing_check import check_billing
from clanker.cloud.calls import CallCancelledError, CallLostError, CloudUnavailableError
from clanker.cloud.coordinator import refuse_second_session
from clanker.cloud.deployment import code_digest
from clanker.cloud.endpoint import Endpoint
from clanker.cloud.ledger import Account
from clanker.cloud.options import ChainOptions, CloudOptions
from clanker.cloud.request import BACKSTOP_SECONDS, SMOKE_FLAG, ModalRequest, new_id
from clanker.cloud.services import CloudServices
from clanker.cloud.uploads import Uploads
from clanker.cloud.volume_run import VolumeRun
from clanker.console.log import counted, format_bytes, log, printable
from clanker.console.suggestions import MODAL_RUN, modal_command
from clanker.devices.gpu_specs import name_on_modal, parse_gpu
from clanker.errors import ClankerError, UsageError
from clanker.launch.checks import check_recipe, check_values
from clanker.launch.options import LaunchOptions
from clanker.options import to_arguments
from clanker.planning.modal_hardware import MOST_HOURS, PREP_HARDWARE, Hardware
from clanker.recipe.resolve import chosen_size
from clanker.serialization.tables import Table, to_table

EXPORTS = ".exports"
IMAGE_CUDA = "13.0"  # of the torch in requirements.txt, as PyPI has it
_SMOKE_HOURS = 0.25
_TOOL_SECONDS = 4 * 3600


def check_session(options: LaunchOptions, cloud: CloudOptions, root: PurePosixPath) -> None:
    """Needs no network, so it can come before any image is built."""
    check_values(options)
    parse_gpu(cloud.gpu)
    if (hours := options.train.session.hours) > MOST_HOURS:
        raise UsageError(
            f"--hours {hours:g} is more than the {MOST_HOURS:g} that one call on Modal allows. "
            "For a longer run, give --budget-hours and use the verb `chain`."
        )
    Uploads(root, hashing=False).rewrite(options)


@dataclass(frozen=True)
class Laptop:
    services: CloudServices
    web_function: WebFunction
    detached: bool

    def check_gpu(self, gpu: str) -> None:
        """Before anything is built or paid for."""
        name = name_on_modal(gpu)
        check_billing(self.services.app_name, name)
        # Not a refusal, since this torch is reported to run on other providers' B300s.
        if name.partition(":")[0] in ("B300", "B200+"):
            log.warning(
                "Modal asks for CUDA 13.1 on a B300, and the image's torch has CUDA %s. Try it "
                "with `%s smoke --gpu B300` first, or choose --gpu B200.",
                IMAGE_CUDA,
                MODAL_RUN,
            )

    def run(self, name: str) -> VolumeRun:
        return VolumeRun(self.services, name)

    def session(self, options: LaunchOptions, cloud: CloudOptions, kind: str = "train") -> int:
        if kind == "smoke":
            hours = min(options.train.session.hours, _SMOKE_HOURS)
            session = replace(options.train.session, hours=hours)
            options = replace(options, train=replace(options.train, session=session))
        request = self._request(options, cloud)
        arguments = (*request.arguments, SMOKE_FLAG) if kind == "smoke" else request.arguments
        request = replace(request, arguments=arguments, trains=kind != "prep")
        if request.run and self.services.unfinished_calls(request.run):
            raise refuse_second_session(request.run)
        self._print_cost(request)
        if not self.detached:
            log.warning(
                "Without `modal run --detach`, the session ends when this command does, or when "
                "this machine sleeps."
            )
        try:
            call = self.services.calls.spawn("coordinate", to_table(request), secret=request.secret)
            if request.run:
                self.services.note_call(request.run, "coordinator", call, request.id)
            return self._result(call)["code"]
        except CloudUnavailableError as error:
            advice = f"The session may have started all the same: `{MODAL_RUN} list` shows it."
            raise ClankerError(f"{error} {advice}") from None
        except KeyboardInterrupt:
            print(self._after_interrupt(request), flush=True)
            raise

    def chain(self, options: LaunchOptions, cloud: CloudOptions, asked: ChainOptions) -> None:
        if asked.list:
            lines = map(self.describe_chain, chains.enrolled_runs(self.services))
            print("\n".join(lines) or "There are no chains.")
            return
        if asked.pause:
            run = str(self._find_chain(options).order.run)
            chains.pause(self.services, run)
            print(self.describe_chain(run))
            return
        deployed = deployed_calls(self.services.app_name)
        if asked.resume:
            chain = chains.resumed(self._find_chain(options), cloud.max_dollars, cloud.secret)
            self.check_gpu(chain.order.gpu)
        else:
            self.check_gpu(cloud.gpu)
            chain = chains.Chain(self._request(options, cloud), asked.cron, asked.timezone)
        question = ("check_chain", code_digest(), to_table(chain))
        answer = self._result(
            self.services.retrying(lambda: deployed.spawn(*question, secret=chain.order.secret))
        )
        if answer.get("warning"):
            log.warning("%s", answer["warning"])
        chain = replace(chain, order=replace(chain.order, run=answer["run"]))
        self._print_cost(chain.order)
        chains.enrol(self.services, chain)
        with suppress(CloudUnavailableError):  # the schedule comes round by itself
            deployed.spawn("tick")
        print(self.describe_chain(answer["run"]))

    def describe_chain(self, run: str) -> str:
        if (chain := chains.read_chain(self.services, run)) is None:
            return ""
        when = f", at '{chain.cron}' {chain.timezone}" if chain.cron else ""
        state = chains.state_of(self.services, run, chain)
        resuming = f" To go on: {modal_command('chain', run)} --resume"
        return printable(
            f"Chain of {run}: {state}. {counted(chain.sessions, 'session')} "
            f"of {chain.order.hours:g} h on {chain.order.gpu} so far{when}."
            f"{resuming if state == 'paused' else ''}"
        )

    def after_stop(self, run: str) -> str | None:
        """What is saved, and where. A stop cuts the last upload short."""
        if not self.run(run).checkpoints():
            return None
        status = self.run(run).status(events=())
        saved = f"Step {status.step} is saved on the volume."
        if status.mirror is None:
            return saved
        return (
            f"{saved} The mirror {status.mirror} may be behind it. Before going on from the "
            f"mirror elsewhere, run `{modal_command('push', run)}`."
        )

    def use_model(
        self,
        run: str,
        arguments: Sequence[str],
        uploads: Uploads,
        gpu: str | None,
        secret: str | None,
    ) -> str:
        """Run a `clanker` command on the run, in a container. Returns what it printed."""
        self.run(run).record()  # refuses a run that is not there
        hardware = Hardware.with_gpu(gpu) if gpu else replace(PREP_HARDWARE, cores=2)
        self._upload(uploads)
        arguments = [*arguments, "--", str(uploads.root / "checkpoints" / run)]
        task = {"run": run, "arguments": arguments, "hardware": to_table(hardware)}
        call = self.services.calls.spawn(
            "use_model", task, hardware=hardware, timeout=_TOOL_SECONDS, secret=secret
        )
        try:
            return self._result(call).get("output", "")
        except KeyboardInterrupt:  # a detached app would go on, with nobody to take its output
            self.services.calls.cancel(call)
            raise

    def export(self, run: str, kind: str, out: Path) -> None:
        """Made on the volume, then brought here."""
        if out.exists() and (kind == "gguf" or not out.is_dir() or any(out.iterdir())):
            raise UsageError(f"{out} exists already. Give a new path.")
        folder, uploads = f"{EXPORTS}/{new_id()}", self.uploads()
        there = uploads.root / "checkpoints" / folder / ("model.gguf" if kind == "gguf" else "")
        self.use_model(run, ["export", f"--format={kind}", f"--out={there}"], uploads, None, None)
        volume = self.services.runs
        for name in sorted(volume.names(folder), key=lambda name: name == "config.json"):
            path = out if kind == "gguf" else out / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with (partial := path.with_name(f"{path.name}.partial")).open("wb") as file:
                file.writelines(volume.chunks(f"{folder}/{name}"))
            shutil.move(partial, path)
        volume.remove(folder)
        print(printable(f"The export is downloaded to {out}."))

    def serve(self, endpoint: Endpoint) -> None:
        if not self.run(endpoint.run).checkpoints():
            raise UsageError(f"There is no run {endpoint.run} with a checkpoint on the volume.")
        if self.run(endpoint.run).recipe().drafter:
            raise UsageError(
                "A drafter is served with its parent, by an engine. `export` it: its README.md has "
                "the command for each."
            )
        url = self.web_function.deploy(endpoint.app_name(self.services.app_name), endpoint)
        rate = self.services.dollars_per_hour(endpoint.hardware)
        print(endpoint.describe(url, self.services.app_name, rate))

    def uploads(self) -> Uploads:
        return Uploads(PurePosixPath(self.services.root.as_posix()))

    def _find_chain(self, options: LaunchOptions) -> chains.Chain:
        """By --run, else by its mirror, else by its size."""
        repo = options.train.mirror.repo
        if options.run is None and repo:
            for run in chains.enrolled_runs(self.services):
                chain = chains.read_chain(self.services, run)
                if chain is not None and f"--hf-repo={repo}" in chain.order.arguments:
                    return chain
        run = options.run or chosen_size(options.train.recipe)
        if (chain := chains.read_chain(self.services, run)) is None:
            raise UsageError(f"The run {run} has no chain. `chain --list` shows the chains.")
        return chain

    def _after_interrupt(self, request: ModalRequest) -> str:
        if not self.detached:
            return "The session ends with this command. Its trainer has 30 s in which to save."
        run = request.run
        with suppress(CloudUnavailableError):  # a mirror may have named it by now
            run = run or self.services.store.get(f"begun/{request.id}")
        cost = f"${self.services.dollars_per_hour(PREP_HARDWARE):.2f} an hour for prep"
        if request.trains:
            rate = self.services.dollars_per_hour(request.hardware)
            cost += f", then ${rate:.2f} an hour on {request.gpu} for up to {request.hours:g} h"
        looking = modal_command("status", run) if run else f"{MODAL_RUN} list"
        return (
            f"The session is still running on Modal, and costs {cost}.\n"
            f"  To save and stop it:  {modal_command('stop', run or 'NAME')}\n"
            f"  To look at it:        {looking}"
        )

    def _request(self, options: LaunchOptions, cloud: CloudOptions) -> ModalRequest:
        gpu, mirrored = cloud.gpu, options.train.mirror.repo
        run = options.run or (None if mirrored else chosen_size(options.train.recipe))
        stored = None
        with suppress(Exception):  # only to refuse sooner: prep compares with the run again
            stored = self.run(run).recipe() if run else None
        check_recipe(options, stored, parse_gpu(gpu)[1])
        if cloud.secret:
            find_secret(cloud.secret)
        uploads = self.uploads()
        arguments = tuple(to_arguments(replace(uploads.rewrite(options), run=None)))
        self._upload(uploads)
        hours = options.train.session.hours
        return ModalRequest(arguments, hours, run, gpu, cloud.max_dollars, cloud.secret)

    def _upload(self, uploads: Uploads) -> None:
        if uploads.files:
            size = format_bytes(sum(path.stat().st_size for path in uploads.files.values()))
            log.info("Uploading %s (%s) to the volume.", counted(len(uploads.files), "file"), size)
            self.services.data.upload(uploads.files)

    def _print_cost(self, request: ModalRequest) -> None:
        rate, account = self.services.dollars_per_hour(request.hardware), Account()
        with suppress(Exception):  # the coordinator enforces it
            account = self.run(request.run).account() if request.run else account
        account = account.with_limit(request.max_dollars)
        hours = min(account.seconds_left(rate) / 3600, request.hours)
        prep_rate = self.services.dollars_per_hour(PREP_HARDWARE)
        prep = f"Prep runs on CPUs first, at ${prep_rate:.2f} an hour."
        if request.trains and account.can_afford(rate, request.hours * 3600):
            most = math.ceil(100 * rate * (hours + BACKSTOP_SECONDS / 3600)) / 100
            prep = (
                f"A session of {hours:.3g} h on {request.gpu} costs about ${rate * hours:,.2f} at "
                f"list prices, and at most ${most:,.2f} if its last save overruns. {prep}"
            )
        print(prep, describe_account(account), flush=True)
        hardware = request.hardware if request.trains else PREP_HARDWARE
        if not hardware.is_priced_by(self.services.rates):
            log.warning(
                "Modal did not report all of its prices, so this estimate and --max-dollars use a "
                "table from 2026. Compare it with https://modal.com/pricing."
            )

    def _result(self, call: str) -> Table:
        """Of a call that succeeded. Anything else is raised."""
        try:
            result = self.services.wait(call)
        except CallLostError as error:
            # At the workspace's spend limit, Modal ends calls without saying why.
            check_billing(self.services.app_name, None)
            if isinstance(error, CallCancelledError):
                raise ClankerError("The call was cancelled, and is not retried.") from None
            raise ClankerError(str(error)) from None
        if result["code"]:
            error_kind = UsageError if result["code"] == UsageError.exit_code else ClankerError
            raise error_kind(result["error"])
        return result


def describe_account(account: Account) -> str:
    limit = "no --max-dollars" if account.limit is None else f"a limit of ${account.limit:,.2f}"
    egress = ""
    if account.egress_bytes:
        sent = format_bytes(account.egress_bytes)
        egress = f" Of that, ${account.egress_dollars:,.2f} is for sending {sent} to the Hub."
    return f"The run has cost about ${account.spent:,.2f} so far, with {limit}.{egress}"
