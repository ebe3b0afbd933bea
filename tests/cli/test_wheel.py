import subprocess
import sys
import sysconfig

import pytest

from tests.support.commands import QUICK, ROOT, clean_environment


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_and_in_a_folder_with_files_of_our_names(tmp_path, corpus, source):
    def run(*command, **settings):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:  # a repository of its own, so that what is not yet committed is tested too
        git = ["git", f"--git-dir={tmp_path / 'repo.git'}", f"--work-tree={ROOT}"]
        run("git", "init", "--bare", tmp_path / "repo.git")
        run(*git, "add", ".", cwd=ROOT)
        run(
            *git, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "All"
        )
        package = f"git+{(tmp_path / 'repo.git').as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-deps",
        package,
    )
    # It borrows our dependencies, and not our own .pth files, which lead to the checkout.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder := tmp_path / "elsewhere").mkdir()
    for name in ("model.py", "sizes.py", "train.py"):
        (folder / name).write_text("raise SystemExit('the wrong file')")
    there = {"cwd": folder, "env": clean_environment()}
    assert str(venv) in run(
        venv / "bin/python", "-c", "import clanker.sizes as s; print(s.__file__)", **there
    )

    output = run(venv / "bin/clanker", "demo", "--minutes", 0.2, **there)
    assert "The run is finished" in output and "unigram" in output and "def parse" in output
    assert (folder / "clanker-demo/report.html").exists()
    flags = [*QUICK, "--source", corpus, "--vocab-size", 300, "--steps", 4, "--ranks", 2]
    assert "finished" in run(venv / "bin/python", "-m", "clanker", "launch", *flags, **there)
