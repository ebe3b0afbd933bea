"""A chain runs on the deployed app's code and tokens, so those are checked when it is set up."""

import shutil
import time

import pytest

from tests.support.commands import ROOT
from tests.support.hub import EXPIRED_TOKEN, TOKEN

NEVER = ["--cron", "0 22 29 2 *"]  # so that a chain which is accepted starts no session


@pytest.fixture
def login(modal, hub):
    """As `hf auth login` leaves it, with a token that expires in that many days."""
    settings = hub.env()
    del settings["HF_TOKEN"]
    modal.extra_env |= settings
    (home := modal.scratch / "login").mkdir()

    def log_in(days):
        (home / "token").write_text(TOKEN)
        expires_at = int(time.time() + days * 86_400)
        stored = f"[oauth]\nhf_token = {TOKEN}\nrefresh_token = x\nexpires_at = {expires_at}\n"
        (home / "stored_tokens").write_text(stored)
        return {"HF_HOME": str(home)}

    return log_in


@pytest.mark.slow
def test_a_chain_is_refused_while_the_deployment_has_other_code(modal, flags, tmp_path):
    older = tmp_path / "older"
    for folder in ("clanker", "model"):
        shutil.copytree(ROOT / folder, older / folder)
    for name in ("modal_app.py", "sizes.py", "requirements.txt"):
        shutil.copy(ROOT / name, older)
    with (older / "model/__init__.py").open("a") as file:
        file.write("# an older line\n")
    modal.app_file = older / "modal_app.py"
    modal.run(verb=("deploy",)).ok()
    modal.app_file = ROOT / "modal_app.py"
    modal.run("chain", *flags).refused("other code", "modal deploy modal_app.py")

    released = (older / "modal_app.py").read_text().replace("def check_chain", "def unknown")
    modal.app_file = older / "modal_app.py"
    modal.app_file.write_text(released)
    modal.run(verb=("deploy",)).ok()
    modal.run("chain", *flags).refused("other code", "modal deploy modal_app.py")
    assert not modal.named("tick")


@pytest.mark.slow
def test_a_chain_is_not_set_up_on_a_token_that_lapses_before_it_ends(modal, corpus, login):
    modal.has_gpus = False
    chain = ["chain", "--size", "tiny", "--source", corpus, "--run", "mine", "--hours", 12]
    mirrored = [*chain, "--hf-repo", "you/name"]
    modal.run(verb=("deploy",), env=login(days=5)).ok()
    advice = ["expires on", "settings/tokens", "modal secret create", "--secret"]
    modal.run(*mirrored, "--budget-hours", 200).refused(*advice)
    modal.run(*mirrored, "--steps", 1000).refused(*advice)  # nothing says how long that takes
    assert not modal.named("tick")
    assert "only public data" in modal.run(*chain, *NEVER).ok().out

    modal.secrets |= {"st-old": {"HF_TOKEN": EXPIRED_TOKEN}, "st-lasting": {"HF_TOKEN": TOKEN}}
    modal.run(*mirrored, "--secret", "old").refused("has expired")
    modal.run(*mirrored, *NEVER, "--secret", "lasting").ok()
    modal.run(*mirrored, "--steps", 1000, "--max-dollars", 30).ok()  # ten hours at most


@pytest.mark.slow
def test_a_session_is_refused_if_its_mirror_or_its_tracker_could_not_log_in(modal, flags, login):
    modal.run(*flags, "--hf-repo", "you/name", env=login(days=-1)).refused("expired on")
    modal.run(*flags, "--tracker", "wandb").refused("WANDB_API_KEY")
    assert not modal.named("prepare")
