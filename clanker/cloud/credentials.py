"""The user's access tokens: finding them on the laptop, and judging them in a container.

`hf auth login` gives a token that expires, and only the Hub's library on that machine can renew
it. So its expiry travels with it, and work that would outlast it is refused beforehand.
"""

import configparser
import math
import os
import time
from pathlib import Path

from clanker.cloud.request import ModalRequest
from clanker.errors import UsageError
from clanker.run_folder.records import RunRecord

EXPIRY_VARIABLE = "_CLANKER_HF_TOKEN_EXPIRES_AT"
_WANDB_VARIABLES = ("API_KEY", "BASE_URL", "ENTITY", "MODE", "PROJECT")
_PREP_SECONDS = 4 * 3600  # allowed for prep and for waiting in Modal's queue

LASTING_TOKEN_ADVICE = (
    "Make a lasting write token at https://huggingface.co/settings/tokens, store it with "
    "`modal secret create huggingface HF_TOKEN=...`, and add `--secret huggingface`."
)


def laptop_credentials() -> dict[str, str | None]:
    """The environment that the containers get. The laptop need not have the Hub's library."""
    home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = Path(os.environ.get("HF_TOKEN_PATH") or Path(os.environ.get("HF_HOME", home), "token"))
    path = path.expanduser()
    token = os.environ.get("HF_TOKEN") or (path.read_text() if path.is_file() else "")
    token = token.strip()
    return {
        "HF_TOKEN": token or None,
        EXPIRY_VARIABLE: _stored_expiry(path.with_name("stored_tokens"), token),
        **{f"WANDB_{name}": os.environ.get(f"WANDB_{name}") for name in _WANDB_VARIABLES},
    }


def _stored_expiry(path: Path, token: str) -> str | None:
    logins = configparser.ConfigParser(interpolation=None)
    try:
        logins.read(path, encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError):  # the library passes over such a file too
        return None
    stated = [
        login.get("expires_at", "") for login in logins.values() if login.get("hf_token") == token
    ]
    return next(filter(str.isdecimal, stated), None)


def token_expires_at() -> float:
    """In a container. Infinite for a token that lasts, or whose end is not known."""
    return float(os.environ.get(EXPIRY_VARIABLE) or math.inf)


def describe_expiry() -> str:
    when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(token_expires_at()))
    verb = "expires" if token_expires_at() > time.time() else "expired"
    return f"The Hub token, which came from `hf auth login`, {verb} on {when}"


def check_session_credentials(
    request: ModalRequest, stored: RunRecord | None, box_ends_at: float
) -> None:
    check_tracker(request)
    if request.mirror(stored) and token_expires_at() < box_ends_at + _PREP_SECONDS:
        raise UsageError(
            f"{describe_expiry()}, so this session could not upload to its end. Run `hf auth "
            f"login --force` for a new one, or give Modal one that lasts. {LASTING_TOKEN_ADVICE}"
        )


def check_tracker(request: ModalRequest) -> None:
    """A tracker that cannot log in is only a warning to the trainer, and nobody would see it."""
    wanted = "wandb" in (request.options.train.session.tracker or ())
    offline = os.environ.get("WANDB_MODE") in ("offline", "disabled")
    if wanted and not offline and not os.environ.get("WANDB_API_KEY"):
        raise UsageError(
            "--tracker wandb needs WANDB_API_KEY. Set it on your machine (for a chain, before "
            "`modal deploy`), or put it in the secret that --secret names."
        )
