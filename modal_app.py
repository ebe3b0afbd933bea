"""clankerDiffusion on Modal: the image, the volumes, the functions and the schedule.

    modal run --detach modal_app.py --size 08b --hours 12
    modal run modal_app.py status --run 08b

docs/modal.md has the rest. What the functions decide is in clanker/cloud.
"""

import os
import re
import sys
from pathlib import Path, PurePosixPath
from typing import Any

import modal

# The newest client for Python 3.10. Containers run the laptop's version too.
if tuple(map(int, re.findall(r"\d+", modal.__version__))) < (1, 6, 4):
    print(
        f"Error: modal {modal.__version__} is too old, and 1.6.4 or newer is needed. Run "
        "`pip install --upgrade modal` on Python 3.10 or newer.",
        file=sys.stderr,
    )
    sys.exit(2)

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))

from clanker.cloud import container, coordinator  # noqa: E402
from clanker.cloud.adapter import ModalVolume, WebFunction  # noqa: E402
from clanker.cloud.chains import TICK_MINUTES  # noqa: E402
from clanker.cloud.credentials import laptop_credentials  # noqa: E402
from clanker.cloud.entry import Cloud  # noqa: E402
from clanker.cloud.request import DAY_SECONDS  # noqa: E402

NAME = "clanker-diffusion"
ROOT = PurePosixPath(os.environ.get("CLANKER_MODAL_ROOT", "/vol"))

image = (
    modal.Image.debian_slim(python_version="3.11")
    .pip_install_from_requirements(str(HERE / "requirements.txt"))
    .pip_install(
        "fastapi>=0.120,<1",
        "gguf>=0.19,<1",
        "llguidance>=1.9,<2",
        "lm-eval>=0.4.13,<0.5",
        "tensorboard>=2.20,<3",
        "transformers>=5.27,<6",
        "wandb>=0.22,<1",
    )
    .env({"CLANKER_MODAL_ROOT": str(ROOT)})
    .add_local_dir(HERE / "clanker", "/root/clanker", ignore=["**/__pycache__"])
    .add_local_dir(HERE / "model", "/root/model", ignore=["**/__pycache__"])
    .add_local_file(HERE / "sizes.py", "/root/sizes.py")
    .add_local_file(HERE / "requirements.txt", "/root/requirements.txt")
)
# Two volumes, because one cannot be reloaded while a file on it is open.
data = modal.Volume.from_name(f"{NAME}-data", create_if_missing=True)
runs = modal.Volume.from_name(f"{NAME}-checkpoints", create_if_missing=True)

volumes: dict[Any, Any] = {ROOT / "data": data, ROOT / "checkpoints": runs}
credentials = laptop_credentials() if modal.is_local() else {}

app = modal.App(NAME, image=image, volumes=volumes, secrets=[modal.Secret.from_dict(credentials)])


@app.function(
    timeout=DAY_SECONDS,
    memory=512,
    nonpreemptible=True,
    retries=modal.Retries(max_retries=3, initial_delay=1.0, backoff_coefficient=3.0),
    single_use_containers=True,
)
def coordinate(request: dict[str, Any]) -> dict[str, Any]:
    """One session. It is one call, so that a detached app keeps all of it."""
    return cloud.carry_out(coordinator.coordinate, request)


# These three get their cores, memory, GPUs and timeout with each call.
@app.function(single_use_containers=True)
def prepare(request: dict[str, Any], slot: str | None = None) -> dict[str, Any]:
    return cloud.carry_out(container.prepare, request, slot)


@app.function(single_use_containers=True)
def train(request: dict[str, Any], slot: str | None = None) -> dict[str, Any]:
    return cloud.carry_out(container.train, request, slot)


@app.function(single_use_containers=True)
def use_model(task: dict[str, Any]) -> dict[str, Any]:
    return cloud.use_model(task)


@app.function(memory=512, timeout=1800, single_use_containers=True)
def check_chain(digest: str, chain: dict[str, Any]) -> dict[str, Any]:
    """Asked of the deployed app: whether its code and its tokens will do for this chain."""
    return cloud.check_chain(digest, chain)


@app.function(schedule=modal.Period(minutes=TICK_MINUTES), memory=256, scaledown_window=2)
def tick() -> None:
    """Once the app is deployed: start the next session of each chain that has none alive."""
    cloud.tick()


def serve() -> Any:
    """The verb `serve` deploys this as an app of its own, for one run and on the GPU asked for."""
    return cloud.serve()


cloud = Cloud(
    NAME,
    ROOT,
    ModalVolume(data, version=2),
    ModalVolume(runs, version=1),  # v2 is in beta, and this volume may hold a run's only copy
    {"coordinate": coordinate, "prepare": prepare, "train": train, "use_model": use_model},
    WebFunction(serve, image, volumes, credentials),
)
cloud.before_building(__file__)


@app.local_entrypoint()
def main(*arguments: str) -> None:
    cloud.main(arguments)
