"""What the deployed app checks before a chain is set up: its code, and its tokens.

A chain's sessions run the code and the tokens of the last `modal deploy`, not the laptop's.
"""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from clanker import _CHECKOUT
from clanker.cloud import chains
from clanker.cloud.credentials import (
    LASTING_TOKEN_ADVICE,
    check_tracker,
    describe_expiry,
    token_expires_at,
)
from clanker.cloud.services import CloudServices
from clanker.errors import UsageError
from clanker.hub_mirror import writing
from clanker.hub_mirror.fetching import read_mirror
from clanker.recipe.budget import Budget
from clanker.recipe.resolve import chosen_size, find_size
from clanker.run_folder.records import MirrorTarget
from clanker.serialization.tables import Table, from_table

DEPLOY_AGAIN = (
    "The deployed app has other code than this checkout, and a chain would run that code. "
    "Run `modal deploy modal_app.py` again. Sessions that are running go on."
)
_SHIPPED = ("modal_app.py", "sizes.py", "requirements.txt", "clanker/**/*.py", "model/**/*.py")
_LOGIN_TOKEN_PREFIX = "hf_oauth_"


def code_digest(checkout: Path | None = _CHECKOUT) -> str:
    """Of what the image holds, which lies in a container as it does in the checkout."""
    assert checkout is not None
    digest = hashlib.sha256()
    paths = [path for pattern in _SHIPPED for path in checkout.glob(pattern)]
    for name in sorted(path.relative_to(checkout).as_posix() for path in paths):
        digest.update(f"{name}\0".encode() + (checkout / name).read_bytes())
    return digest.hexdigest()


def check_chain(services: CloudServices, digest: str, table: Table) -> Table:
    """The result names the run, which a mirror may decide. It may also hold a warning."""
    if digest != code_digest():  # first, since other code may not be able to read the table
        raise UsageError(DEPLOY_AGAIN)
    chain = from_table(chains.Chain, table, "The chain")
    chains.check_schedule(chain.cron, chain.timezone)
    check_tracker(chain.order)
    chain = replace(chain, order=chain.order.named())
    run = str(chain.order.run)
    services.reload(services.runs)
    mirror = chain.order.mirror(services.folder(run).record())
    expiry = _expiry_warning(services, chain, mirror)
    if mirror is None:
        warning = expiry and f"{expiry} From then on, the chain can read only public data."
        return {"code": 0, "run": run, "warning": warning}
    if expiry or not os.environ.get("HF_TOKEN"):
        problem = expiry or "The app was deployed without a Hub token."
        raise UsageError(f"{problem} The mirror needs one. {LASTING_TOKEN_ADVICE}")
    writing.check_access(mirror)
    return {"code": 0, "run": run}


def _expiry_warning(
    services: CloudServices, chain: chains.Chain, mirror: MirrorTarget | None
) -> str | None:
    """Says so if the token may expire before the chain ends."""
    if token_expires_at() == math.inf:
        if os.environ.get("HF_TOKEN", "").startswith(_LOGIN_TOKEN_PREFIX):
            return "The Hub token came from `hf auth login`, and expires at a time not known here."
        return None
    expiry = datetime.fromtimestamp(token_expires_at(), chains.UTC)
    if chain.ends_before(expiry, datetime.now(chains.UTC), _hours_left(services, chain, mirror)):
        return None
    return f"{describe_expiry()}, and this chain may run longer."


def _hours_left(services: CloudServices, chain: chains.Chain, mirror: MirrorTarget | None) -> float:
    """The most that the budget and the spending limit allow. Infinite if neither gives hours."""
    request, run = chain.order, str(chain.order.run)
    account = services.ledger(run).account().with_limit(request.max_dollars)
    paid_hours = account.seconds_left(services.dollars_per_hour(request.hardware)) / 3600
    record, checkpoints = services.folder(run).record(), services.folder(run).checkpoints()
    newest = checkpoints[0].record if checkpoints else None
    if record is None and mirror is not None:
        with suppress(UsageError):  # it holds no run yet, or the probe will say what is wrong
            newest = read_mirror(mirror.repo)[0]
            record = newest.run
    default = Budget("hours", find_size(chosen_size(request.options.train.recipe)).budget_hours)
    budget = request.options.train.budget.chosen() or (record.budget if record else default)
    if budget.unit != "hours":
        return paid_hours
    return min(paid_hours, budget.total - (newest.counters.spent("hours") if newest else 0.0))
