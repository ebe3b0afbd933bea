"""Modal's control plane on loopback. The client and the container runtime are Modal's own.

A call starts `modal._container_entrypoint` in a folder that holds only the uploaded files.
Volumes are folders, mounted as links. The `modal` command sees no package but those that come with
it. As Modal does, the server can fail for a while, lose a reply, queue a call and cancel one.
It refuses GPUs without a payment method, and all work past the spend limit, in the words that
Modal's users report.

It cannot show image builds, GPUs, or how real volumes behave.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from grpclib import GRPCError, Status
from grpclib.const import Handler
from grpclib.server import Server
from modal._serialization import deserialize_data_format, serialize_data_format
from modal_proto import api_pb2 as api

from tests.support import commands, forks, laptop
from tests.support.commands import ROOT, Result, wait_for

_GPUS = {"T4", "L4", "A10", "L40S", "A100", "A100-40GB", "A100-80GB", "RTX-PRO-6000"}
_GPUS |= {"H100", "H100!", "H200", "B200", "B200+", "B300"}
_STREAMS = (
    "AppGetLogs",
    "VolumeListFiles",
    "VolumeListFiles2",
    "DictContents",
    "FunctionCallGetDataIn",
)
_BLOCK_BYTES = 8 * 2**20  # of a v2 volume, which leaves out the zeros at the end of each
_RESULT = api.GenericResult
_hidden_modules = cache(laptop.modules_that_modal_lacks)
_IDLE = ("AppHeartbeat", "ContainerHello", "TaskResult", "VolumeReload", "ClientHello")
_PAST_SPEND_LIMIT = {
    "AppCreate": "Workspace ac-0001 has exceeded its spend limit",
    "FunctionMap": "Function call failed: workspace billing cycle spend limit reached",
}


@dataclass
class Call:
    id: str
    name: str
    app_id: str
    definition: api.Function
    input: api.FunctionInput
    output: api.FunctionGetOutputsItem | None = None
    process: subprocess.Popen | None = None
    starts: int = 0
    delivered: bool = False
    preempted: bool = False
    spans: list = field(default_factory=list)  # when each of its containers began and ended
    created_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    cancelled: bool = False
    body: bytes = b""  # of a web request
    messages: list = field(default_factory=list)  # of its response
    attempt_output: api.FunctionGetOutputsItem | None = None  # a failure, which may be retried

    def end(self, output):
        if self.output is None:
            self.output, self.ended_at = output, time.time()

    @property
    def failed(self):
        """As Modal's alerts judge it."""
        return (
            self.output is not None and self.output.result.status == _RESULT.GENERIC_STATUS_FAILURE
        )


def rates_at(gpu, core, gib):
    """Under the names that `modal billing rates --json` prints, with one price for every card."""
    cards = "t4 l4 a10g l40s a100_40gb a100_80gb rtx6000 h100 h200 b200 b300"
    rates = {f"gpu_hour_cost_{card}": gpu for card in cards.split()}
    rates |= {"cpu_hour_cost": core, "cpu_hour_cost_sandbox": 3 * core, "mem_gib_hour_cost": gib}
    return {name: f"{dollars:.5f}" for name, dollars in rates.items()}


def _most_at_once(spans):
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(itertools.accumulate(step for _, step in changes), default=0)


def _ending(status, words):
    return api.FunctionGetOutputsItem(result=_RESULT(status=status, exception=words))


class ModalServer:
    def __init__(self, scratch):
        self.scratch, self.root = Path(scratch), Path(scratch, "volumes")
        self.root.mkdir(parents=True)
        self.calls, self.images, self.commits, self.requests = {}, [], [], []
        self.secrets, self.deployed, self.extra_env, self.python = {}, {}, {}, sys.executable
        self._apps, self._functions, self._mounts, self._blobs, self._dicts = {}, {}, {}, {}, {}
        self.laptop_python, self.laptop_extras, self.app_file = None, (), ROOT / "modal_app.py"
        self.volume_versions, self._blocks = {}, {}
        self.down_until = 0.0  # before which every request is answered with UNAVAILABLE
        self.loses_reply = lambda name, request: False  # asked once a request has been carried out
        self.has_gpus = True  # else calls that need one stay queued
        self.has_payment_method, self.is_past_spend_limit = True, False
        self.rates = None  # today's prices by Modal's names for them. With None it does not tell
        self.tells_containers_rates = True
        self._replies = {}  # by idempotency key, which the client's own retries repeat
        self._mounting = threading.Lock()
        self._numbers, self._closed = itertools.count(1), False
        self._files = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=self.root))
        self._files.blocks = self._blocks
        threading.Thread(target=self._files.serve_forever, args=(0.02,), daemon=True).start()
        listener = socket.create_server(("127.0.0.1", 0))
        self.url, self._loop = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            asyncio.new_event_loop(),
        )
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()

    async def _start(self, listener):
        self._server = Server([self])
        await self._server.start(sock=listener)

    def close(self):
        self._closed = True
        for call in list(self.calls.values()):
            self.kill(call)
        self._loop.call_soon_threadsafe(self._server.close)
        self._files.shutdown()

    # What tests use.

    def env(self):
        """Built from nothing, so that no real account can be reached."""
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(self.scratch),
            "MODAL_SERVER_URL": self.url,
            "MODAL_STREAMS_URL": self.url,
            "MODAL_TOKEN_ID": "ak-test",
            "MODAL_TOKEN_SECRET": "as-test",
            "MODAL_CONFIG_PATH": str(self.scratch / "missing.toml"),
            "CLANKER_MODAL_ROOT": str(self.root),
            "CLANKER_LEASE_SECONDS": "8",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "COLUMNS": "400",
            **self.extra_env,
        }

    def start(self, *arguments, verb=("run",), env=None, cwd=None):
        modal = [sys.executable, laptop.__file__]
        if commands.fork_children and "PYTHONPATH" not in self.extra_env:
            modal = [forks.python(), "-P", "-m", laptop.__name__]
        if self.laptop_python:
            modal = [self.laptop_python, "-m", "modal"]
        command = [*modal, *verb, self.app_file, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        hidden = " ".join(set(_hidden_modules()) - set(self.laptop_extras))
        environment = self.env() | {laptop.HIDDEN_VARIABLE: hidden} | (env or {})
        return subprocess.Popen(
            list(map(str, command)), env=environment, cwd=cwd or self.scratch, **pipes
        )

    def run(self, *arguments, **settings):
        return self.finish(self.start(*arguments, **settings))

    def finish(self, client):
        output = client.communicate(timeout=400)[0]
        if missing := re.search(r"(ModuleNotFound|Import)Error: .*", output):
            raise AssertionError(
                f"The laptop has only `modal`, perhaps on Python 3.10, and failed with "
                f"{missing[0]}. Move that import into the function that needs it.\n{output}"
            )
        return Result(client.returncode, output, output + self.logs())

    def logs(self):
        return "".join(path.read_text() for path in sorted(self.scratch.glob("task-*/log")))

    def named(self, name):
        return [call for call in list(self.calls.values()) if call.name == name]

    def is_idle(self):
        return all(
            call.output and len(call.spans) == call.starts for call in list(self.calls.values())
        )

    def most_gpu_calls_at_once(self):
        """A call counts from when it is made, be it queued, until it has its result."""
        calls = self.named("train")
        return _most_at_once((call.created_at, call.ended_at or time.time()) for call in calls)

    def most_gpu_containers_at_once(self):
        """A container counts until its process is gone, which is a moment after its call's end."""
        return _most_at_once(span for call in self.named("train") for span in call.spans)

    def chain(self, run):
        """Its entry in the Dict of chains."""
        entries = self._dicts["di-clanker-diffusion-chains"].items()
        return next(pickle.loads(value) for key, value in entries if pickle.loads(key) == run)

    def go_down(self, seconds):
        self.down_until = time.time() + seconds

    def cancel(self, call, terminate=False):
        """As from the dashboard. The container learns of it with its next heartbeat."""
        words = "Function call was cancelled by user or a failure."
        call.cancelled = call.output is None
        call.end(_ending(_RESULT.GENERIC_STATUS_TERMINATED, words))
        if terminate:
            self.kill(call)

    def reach_spend_limit(self, ending=(), words=""):
        """No app or call can be started any more, and the running calls of these functions fail."""
        self.is_past_spend_limit = True
        for call in [call for name in ending for call in self.named(name)]:
            call.end(_ending(_RESULT.GENERIC_STATUS_FAILURE, words))
            self.kill(call)

    def tick(self):
        """As the schedule of the deployed app would."""
        function_id = self._apps[self.deployed["clanker-diffusion"]]["functions"]["tick"]
        assert self._functions[function_id][1].schedule.period.minutes
        empty = api.FunctionInput(args=pickle.dumps(((), {})), data_format=api.DATA_FORMAT_PICKLE)
        return self._call(function_id, empty)

    def web_function(self, app_name):
        (function_id,) = self._apps[self.deployed[app_name]]["functions"].values()
        return function_id, self._functions[function_id][1]

    def post(self, app_name, path, body):
        """The status and the body of the response, once Modal's proxy has let the request in."""
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        arguments = pickle.dumps((({**scope, "query_string": b""},), {}))
        sent = api.FunctionInput(args=arguments, data_format=api.DATA_FORMAT_PICKLE)
        call = self._call(self.web_function(app_name)[0], sent, body)
        wait_for(lambda: call.output, 200)
        assert call.messages, self.logs()
        start, *parts = call.messages
        return start["status"], b"".join(part["body"] for part in parts)

    def preempt(self, call):
        call.preempted = True
        call.process.send_signal(signal.SIGINT)

    def family(self, call):
        """The ids of the container's processes, parents first."""
        if call.process is None or call.process.poll() is not None:
            return []
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True)
        pairs = [tuple(map(int, line.split())) for line in listing.stdout.splitlines()]
        family = [call.process.pid]
        for parent in family:
            family += [pid for pid, ppid in pairs if ppid == parent]
        return family

    def kill(self, call, number=signal.SIGKILL):
        """The whole container at once, with the children that have sessions of their own."""
        for pid in self.family(call):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    # Containers.

    def _id(self, prefix):
        return f"{prefix}-{next(self._numbers):04d}"

    def _call(self, function_id, function_input, body=b""):
        app_id, definition = self._functions[function_id]
        call = Call(self._id("fc"), definition.function_name, app_id, definition, function_input)
        call.body, self.calls[call.id] = body, call
        threading.Thread(target=self._attend, args=(call,), daemon=True).start()
        return call

    def _attend(self, call):
        """A preempted input starts again. A failed or killed one does only if it has retries."""
        retries = call.definition.retry_policy.retries
        while call.output is None and not self._closed:
            queued = call.definition.resources.gpu_config.count and not self.has_gpus
            if queued or time.time() < self.down_until:
                time.sleep(0.05)
                continue
            call.delivered, call.preempted, call.attempt_output = False, False, None
            began, call.process = time.time(), self._container(call)
            call.starts += 1
            ending = _ending(_RESULT.GENERIC_STATUS_FAILURE, "Runner killed, exit code: 137.")
            try:
                call.process.wait(call.definition.timeout_secs)
            except subprocess.TimeoutExpired:
                self.kill(call)
                ending = _ending(_RESULT.GENERIC_STATUS_TIMEOUT, "The input hit its timeout.")
            call.spans.append((began, time.time()))
            met_outage = not call.delivered and self.down_until > began
            if not call.preempted and not met_outage and (retries := retries - 1) < 0:
                call.end(call.attempt_output or ending)

    def _mounted(self, call):
        """Containers of the same files share a folder, and so compile them only once."""
        files = [file for mount in call.definition.mount_ids for file in self._mounts[mount]]
        listing = str(sorted((file.filename, file.sha256_hex) for file in files))
        folder = self.scratch / f"image-{hashlib.sha256(listing.encode()).hexdigest()[:8]}"
        with self._mounting:
            for file in [] if folder.exists() else files:
                path = folder / file.filename.lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._blobs[file.sha256_hex])
        return folder / "root"

    def _container(self, call):
        task, home = self.scratch / self._id("task"), self._mounted(call)
        task.mkdir()
        functions = self._apps[call.app_id]["functions"]
        objects = [
            api.Object(object_id=f, function_handle_metadata=self._handle(f))
            for f in functions.values()
        ]
        objects += [api.Object(object_id=d.object_id) for d in call.definition.object_dependencies]
        arguments = api.ContainerArguments(
            task_id=task.name,
            function_id=f"fu-{call.id}",  # which tells us whose request for an input it is
            app_id=call.app_id,
            function_def=call.definition,
            environment_name="main",
            app_layout=api.AppLayout(objects=objects, function_ids=functions),
        )
        (task / "arguments").write_bytes(arguments.SerializeToString())
        env = self.env() | {
            "MODAL_IS_REMOTE": "1",
            "MODAL_TASK_ID": task.name,
            "MODAL_CONTAINER_ARGUMENTS_PATH": str(task / "arguments"),
            "MODAL_HEARTBEAT_INTERVAL": "2",
            "PYTHONPATH": os.pathsep.join([str(home), self.extra_env.get("PYTHONPATH", str(task))]),
        }
        for secret in call.definition.secret_ids:
            env |= self.secrets[secret]
        with (task / "log").open("w") as log:
            command = [self.python, "-m", "modal._container_entrypoint"]
            return subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log)

    def _handle(self, function_id):
        definition = self._functions[function_id][1]
        return api.FunctionHandleMetadata(
            function_name=definition.function_name,
            web_url=f"https://{function_id}.invalid" if definition.webhook_config.type else "",
            function_type=api.Function.FUNCTION_TYPE_FUNCTION,
            supported_input_formats=[api.DATA_FORMAT_PICKLE],
            supported_output_formats=[api.DATA_FORMAT_PICKLE],
        )

    def _path(self, request):
        return self.root / request.volume_id.rpartition("-")[2] / request.path.lstrip("/")

    # The protocol. A method returns its reply's fields, or for a stream yields them.

    def __mapping__(self):
        from modal_proto.api_grpc import ModalClientBase

        class Unimplemented(ModalClientBase):
            pass

        Unimplemented.__abstractmethods__ = frozenset()
        return {
            route: Handler(
                partial(self._serve, route.rpartition("/")[2], handler.reply_type), *handler[1:]
            )
            for route, handler in Unimplemented().__mapping__().items()
        }

    async def _serve(self, name, reply_type, stream):
        request = await stream.recv_message()
        self.requests.append(name)
        self._require_service()
        if name not in _IDLE and not hasattr(self, name):
            raise GRPCError(Status.UNIMPLEMENTED, name)
        in_container = stream.metadata["x-modal-client-type"] == str(api.CLIENT_TYPE_CONTAINER)
        if name == "WorkspaceBillingRates" and in_container and not self.tells_containers_rates:
            raise GRPCError(Status.PERMISSION_DENIED, "Not from a container")
        if self.is_past_spend_limit and name in _PAST_SPEND_LIMIT:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, _PAST_SPEND_LIMIT[name])
        if name in _STREAMS:
            async for fields in getattr(self, name)(request):
                await stream.send_message(reply_type(**fields))
            return
        key = stream.metadata.get("x-idempotency-key") if name == "FunctionMap" else None
        reply = self._replies.get(key) or ({} if name in _IDLE else getattr(self, name)(request))
        fields = await reply if asyncio.iscoroutine(reply) else reply
        if key:
            self._replies[key] = fields
        if self.loses_reply(name, request):
            raise GRPCError(Status.UNAVAILABLE, "The reply was lost")
        await stream.send_message(reply_type(**fields or {}))

    def _require_service(self):
        if time.time() < self.down_until:
            raise GRPCError(Status.UNAVAILABLE, "The control plane is down")

    def WorkspaceNameLookup(self, request):
        return {"username": "you"}

    def WorkspaceBillingRates(self, request):
        if self.rates is None:
            raise GRPCError(Status.PERMISSION_DENIED, "This token may not read prices")
        return {"rates": self.rates}

    def AppCreate(self, request):
        self._apps[app_id := self._id("ap")] = {"functions": {}, "done": False}
        return {"app_id": app_id}

    def AppGetByDeploymentName(self, request):
        return {"environment_name": "main"}

    def AppPublish(self, request):
        self._apps[request.app_id]["functions"] = dict(request.function_ids)
        self._apps[request.app_id]["detached"] = request.app_state != api.APP_STATE_EPHEMERAL
        if request.app_state == api.APP_STATE_DEPLOYED:
            self.deployed[request.name] = request.app_id
        return {"deployed_at": time.time()}

    def AppClientDisconnect(self, request):
        self._apps[request.app_id]["done"] = True
        for call in list(self.calls.values()):
            if call.app_id == request.app_id and not self._apps[request.app_id].get("detached"):
                self.cancel(call)

    async def AppGetLogs(self, request):
        while not self._apps[request.app_id]["done"]:
            await asyncio.sleep(0.05)
        yield {"app_done": True}

    def EnvironmentGetOrCreate(self, request):
        settings = api.EnvironmentSettings(image_builder_version="2025.06")
        return {
            "environment_id": "en-1",
            "metadata": api.EnvironmentMetadata(name="main", settings=settings),
        }

    def ImageGetOrCreate(self, request):
        self.images.append(request.image)
        built = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_SUCCESS)
        return {"image_id": self._id("im"), "result": built}

    def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - set(self._blobs)}

    def MountPutFile(self, request):
        if hashlib.sha256(request.data).hexdigest() == request.sha256_hex:
            self._blobs[request.sha256_hex] = request.data
        return {"exists": request.sha256_hex in self._blobs}

    def MountGetOrCreate(self, request):
        self._mounts[mount_id := self._id("mo")] = list(request.files)
        return {
            "mount_id": mount_id,
            "handle_metadata": api.MountHandleMetadata(content_checksum_sha256_hex="0"),
        }

    def SecretGetOrCreate(self, request):
        secret_id = f"st-{request.deployment_name}" if request.deployment_name else self._id("st")
        if request.deployment_name and secret_id not in self.secrets:
            raise GRPCError(Status.NOT_FOUND, "No such secret")
        self.secrets.setdefault(secret_id, dict(request.env_dict))
        return {"secret_id": secret_id}

    def VolumeGetOrCreate(self, request):
        name = request.deployment_name
        if name not in self.volume_versions and not request.object_creation_type:
            raise GRPCError(Status.NOT_FOUND, "No such volume")
        version = self.volume_versions.setdefault(name, request.version or api.VOLUME_FS_VERSION_V1)
        if request.version not in (0, version):
            raise GRPCError(Status.INVALID_ARGUMENT, f"The volume exists, with version {version}")
        if not (mount := self.root / name.rpartition("-")[2]).exists():
            (folder := self.scratch / f"__modal/volumes/vo-{name}").mkdir(parents=True)
            mount.symlink_to(folder)
        return {"volume_id": f"vo-{name}", "metadata": api.VolumeMetadata(version=version)}

    def VolumeCommit(self, request):
        self.commits.append(
            {path.parent.name for path in self.root.glob("checkpoints/*/step-*/manifest.json")}
        )

    def VolumePutFiles(self, request):
        for file in request.files:
            path = self.root / request.volume_id.rpartition("-")[2] / file.filename.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._blobs[file.sha256_hex])

    def VolumePutFiles2(self, request):
        missing, url = [], f"http://127.0.0.1:{self._files.server_port}"
        for file_index, file in enumerate(request.files):
            blocks = [self._blocks.get(block.contents_sha256.hex()) for block in file.blocks]
            missing += [
                {"file_index": file_index, "block_index": index, "put_url": url}
                for index, block in enumerate(blocks)
                if block is None
            ]
            if None not in blocks:
                path = self.root / request.volume_id.rpartition("-")[2] / file.path.lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                padded = b"".join(block.ljust(_BLOCK_BYTES, b"\0") for block in blocks)
                path.write_bytes(padded[: file.size])
        return {"missing_blocks": missing}

    def VolumeRemoveFile(self, request):
        shutil.rmtree(self._path(request))

    VolumeRemoveFile2 = VolumeRemoveFile

    async def VolumeListFiles(self, request):
        if not self._path(request).is_dir():
            raise GRPCError(Status.NOT_FOUND, "No such folder")
        paths = (f"{request.path}/{path.name}" for path in self._path(request).iterdir())
        yield {"entries": [api.FileEntry(path=path, type=api.FileEntry.FILE) for path in paths]}

    VolumeListFiles2 = VolumeListFiles

    def VolumeGetFile2(self, request):
        if not (path := self._path(request)).is_file():
            raise GRPCError(Status.NOT_FOUND, "No such file")
        frozen = self.root / ".served" / self._id("file")
        frozen.parent.mkdir(exist_ok=True)
        size = Path(shutil.copy(path, frozen)).stat().st_size
        url = f"http://127.0.0.1:{self._files.server_port}/{quote(str(frozen.relative_to(self.root)))}"
        return {"get_urls": [url] * bool(size), "size": size, "len": size}

    def DictGetOrCreate(self, request):
        self._dicts.setdefault(f"di-{request.deployment_name}", {})
        return {"dict_id": f"di-{request.deployment_name}"}

    def DictUpdate(self, request):
        (entry,), entries = request.updates, self._dicts[request.dict_id]
        created = entry.key not in entries
        if created or not request.if_not_exists:
            entries[entry.key] = entry.value
        return {"created": created}

    def DictGet(self, request):
        value = self._dicts[request.dict_id].get(request.key)
        return {"found": value is not None, "value": value}

    async def DictContents(self, request):
        for key, value in list(self._dicts[request.dict_id].items()):
            yield {"key": key, "value": value}

    def FunctionPrecreate(self, request):
        function_id = self._id("fu")
        self._functions[function_id] = (
            request.app_id,
            api.Function(function_name=request.function_name),
        )
        return {"function_id": function_id, "handle_metadata": self._handle(function_id)}

    def FunctionCreate(self, request):
        function_id, data = request.existing_function_id, request.function_data
        reply = self._define(function_id, request.app_id, request.function)
        if not data.ranked_functions:
            data = api.FunctionData(ranked_functions=[{"function": request.function}])
        return reply | {
            "function_id": function_id,
            "function": request.function,
            "function_data": data,
        }

    def _define(self, function_id, app_id, definition):
        gpu = definition.resources.gpu_config
        most = 4 if gpu.gpu_type == "A10" else 8
        if definition.timeout_secs > 86_400 or definition.retry_policy.retries > 10:
            raise GRPCError(Status.INVALID_ARGUMENT, "Too long a timeout, or too many retries")
        if gpu.count and (gpu.gpu_type not in _GPUS or gpu.count > most):
            raise GRPCError(Status.INVALID_ARGUMENT, f"No such GPU: {gpu}")
        if gpu.count and not self.has_payment_method:
            words = f"Please add a payment method to use {gpu.gpu_type} GPU functions."
            raise GRPCError(Status.INVALID_ARGUMENT, words)
        self._functions[function_id] = app_id, definition
        return {"handle_metadata": self._handle(function_id)}

    def FunctionBindParams(self, request):
        (app_id, base), options = self._functions[request.function_id], request.function_options
        bound = api.Function.FromString(base.SerializeToString())
        bound.timeout_secs = options.timeout_secs or base.timeout_secs
        if options.HasField("resources"):
            bound.resources.CopyFrom(options.resources)
        if options.replace_secret_ids:
            bound.secret_ids[:] = options.secret_ids
        return {"bound_function_id": (bound_id := self._id("fu"))} | self._define(
            bound_id, app_id, bound
        )

    def FunctionGet(self, request):
        app = self._apps.get(self.deployed.get(request.app_name))
        if app is None or request.object_tag not in app["functions"]:
            raise GRPCError(Status.NOT_FOUND, "No such function")
        function_id = app["functions"][request.object_tag]
        data = api.FunctionData(ranked_functions=[{"function": self._functions[function_id][1]}])
        return {
            "function_id": function_id,
            "handle_metadata": self._handle(function_id),
            "function": data,
        }

    def FunctionMap(self, request):
        call = self._call(request.function_id, request.pipelined_inputs[0].input)
        inputs = [api.FunctionPutInputsResponseItem(input_id=f"in-{call.id}")]
        return {"function_call_id": call.id, "pipelined_inputs": inputs}

    async def FunctionGetOutputs(self, request):
        call, deadline = self.calls[request.function_call_id], time.time() + min(request.timeout, 5)
        while call.output is None and time.time() < deadline:
            await asyncio.sleep(0.05)
            self._require_service()
        return {"outputs": [call.output]} if call.output else {"num_unfinished_inputs": 1}

    def FunctionCallCancel(self, request):
        self.cancel(self.calls[request.function_call_id], request.terminate_containers)

    def FunctionGetInputs(self, request):
        call = self.calls[request.function_id.removeprefix("fu-")]
        item = api.FunctionGetInputsItem(
            input_id=f"in-{call.id}", input=call.input, function_call_id=call.id
        )
        delivered, call.delivered = call.delivered or call.cancelled, True
        return {"inputs": [api.FunctionGetInputsItem(kill_switch=True) if delivered else item]}

    async def FunctionCallGetDataIn(self, request):
        call = self.calls[request.function_call_id]
        message = {"type": "http.request", "body": call.body, "more_body": False}
        data = serialize_data_format(message, api.DATA_FORMAT_ASGI)
        yield {"data_format": api.DATA_FORMAT_ASGI, "data": data, "index": 1}
        while call.output is None and not self._closed:
            await asyncio.sleep(0.05)

    def FunctionCallPutDataOut(self, request):
        self.calls[request.function_call_id].messages += [
            deserialize_data_format(chunk.data, chunk.data_format, None)
            for chunk in request.data_chunks
        ]

    def FunctionPutOutputs(self, request):
        for item in request.outputs:
            output = api.FunctionGetOutputsItem(result=item.result, data_format=item.data_format)
            call = self.calls[item.input_id.removeprefix("in-")]
            call.attempt_output = output
            if item.result.status != _RESULT.GENERIC_STATUS_FAILURE:
                call.end(output)

    async def ContainerHeartbeat(self, request):
        await asyncio.sleep(0.5)
        calls = list(self.calls.values())
        inputs = [
            f"in-{call.id}" for call in calls if call.cancelled and len(call.spans) < call.starts
        ]
        return {"cancel_input_event": {"input_ids": inputs}} if inputs else {}


class _Files(SimpleHTTPRequestHandler):
    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.blocks[hashlib.sha256(content).hexdigest()] = content
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
