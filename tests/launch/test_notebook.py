import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import QUICK, ROOT, SHAPE, clean_environment
from tests.support.hub import TOKEN
from tests.support.models import make_parent
from tests.support.runs import logged, status

# What huggingface_hub asks of Colab's kernel. The kernel's children have none of it.
COLAB_KERNEL = f"""
import builtins, sys, types
builtins.get_ipython = lambda: "<google.colab._shell.Shell object>"
secrets = types.SimpleNamespace(get={{"HF_TOKEN": {TOKEN!r}}}.get)
sys.modules["google.colab"] = types.SimpleNamespace(userdata=secrets)
sys.modules["google.colab.errors"] = types.SimpleNamespace(Error=Exception)
"""
KAGGLE_KERNEL = f"""
import os, sys, types
os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"
client = types.SimpleNamespace(get_secret={{"HF_TOKEN": {TOKEN!r}}}.get)
sys.modules["kaggle_secrets"] = types.SimpleNamespace(UserSecretsClient=lambda: client)
"""


def run_cells(folder, env, kernel="", notebook="first_gpu", **settings):
    """As a new machine would, with `settings` in place of the first cell's."""
    cells = json.loads((ROOT / f"docs/{notebook}.ipynb").read_text())["cells"]
    first, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    own = (f"{name} = {value!r}" for name, value in settings.items())
    folder.mkdir()
    result = subprocess.run(
        [sys.executable, "-c", "\n".join([kernel, first, *own, *rest])],
        cwd=folder,
        env=clean_environment() | env | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("converts", [True, False])
def test_the_notebook_trains_resumes_through_the_hub_and_talks(
    converts, hub, corpus, data, tmp_path
):
    options = ["--device", "cpu", "--steps", "6", "--val-every", "0"]
    if converts:
        make_parent(tmp_path / "parent", data)
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
        template += "{% if add_generation_prompt %}assistant: {% endif %}"
        (tmp_path / "parent/chat_template.jinja").write_text(template)
        options += ["--size", "tiny", "--seq-len", "32"]
    else:
        options += [*SHAPE, "--vocab-size", "300"]
    parent = str(tmp_path / "parent") if converts else None
    settings = {"HF_REPO": "me/first", "PARENT": parent, "SOURCE": str(corpus)}
    run_cells(tmp_path / "a", hub.env(), OPTIONS=[*options, "--stop-at-step", "3"], **settings)
    said = run_cells(tmp_path / "b", hub.env(), OPTIONS=options, **settings)
    run = tmp_path / "b/checkpoints/first"
    assert (status(run).state, status(run).objective) == ("finished", "block")
    assert logged(run, "time")[:3] == logged(tmp_path / "a/checkpoints/first", "time")
    assert converts or "The sea was" in said


@pytest.mark.slow
def test_colabs_secret_reaches_the_trainer_and_is_neither_shown_nor_stored(hub, corpus, tmp_path):
    env = {name: value for name, value in hub.env().items() if name != "HF_TOKEN"}
    options = [*QUICK, "--steps", "2", "--vocab-size", "300"]
    settings = {"HF_REPO": "me/first", "PARENT": None, "SOURCE": str(corpus), "OPTIONS": options}
    said = run_cells(tmp_path / "colab", env, COLAB_KERNEL, **settings)
    assert hub.steps("me/first")[-1] == 2
    files = [path for top in (tmp_path, Path(env["HF_HOME"])) for path in top.rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert TOKEN not in said and TOKEN.encode() not in written


@pytest.mark.slow
def test_the_tpus_notebook_goes_on_from_kaggle_to_colab_without_its_source(hub, corpus, tmp_path):
    env = {name: value for name, value in hub.env().items() if name != "HF_TOKEN"}
    source = shutil.copy(corpus, tmp_path)
    options = [*map(str, QUICK), "--recipe", "plain", "--steps", "4", "--vocab-size", "300"]
    sessions = {
        "kaggle": (
            KAGGLE_KERNEL,
            [*options, "--device", "xla", "--source", source, "--stop-at-step", "2"],
        ),
        "colab": (COLAB_KERNEL, [*options, "--device", "cpu"]),
    }
    for name, (kernel, flags) in sessions.items():
        settings = {"HF_REPO": "me/mine", "OPTIONS": flags, "WORK": str(tmp_path / name)}
        said = run_cells(tmp_path / name, env, kernel, "free_tpu", **settings)
        assert TOKEN not in said
        Path(source).unlink(missing_ok=True)
    assert "finished" in said and hub.steps("me/mine")[-1] == 4
