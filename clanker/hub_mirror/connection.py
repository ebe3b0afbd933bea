"""Calls to a mirror's repo or bucket, with refusals put in words that say what to do."""

from typing import Any

from clanker.hub_client.failures import HubRefusedError, is_full_quota
from clanker.hub_client.process import HubProcess

_LONGEST_REASON = 300  # characters


class Connection(HubProcess):
    """The targets are "repo" and "bucket", whose methods are in `transfers.py`."""

    def __init__(self, repo: str, *, show_bars: bool = False) -> None:
        super().__init__("clanker.hub_mirror.transfers", [repo], show_bars=show_bars)
        self.repo = repo

    def call(self, target: str, method: str, *arguments: Any, size_bytes: float = 0) -> Any:
        try:
            return super().call(target, method, *arguments, size_bytes=size_bytes)
        except HubRefusedError as error:
            raise HubRefusedError(
                self._explain(error, target), error.status, error.detail
            ) from None

    def _explain(self, error: HubRefusedError, store: str) -> str:
        if is_full_quota(error.detail):
            advice = "Free some space on the Hub."
            if store == "repo":
                advice = "Free some, or keep the state where only what it holds now counts: "
                advice += "--hf-store bucket."
            return f"The Hub's storage quota for {self.repo} is full. {advice}"
        if error.status in (401, 403):
            problem = "has expired" if error.status == 401 else "may not read and write there"
            return (
                f"The Hub answered {error.status} for {self.repo}: the access token is missing, or "
                f"{problem}. Set HF_TOKEN to a write token, or run `hf auth login`."
            )
        if error.status == 404:
            return f"The Hub has no {store} {self.repo}, or lacks a file of it."
        reason = " ".join(error.detail.split())[:_LONGEST_REASON] if error.status else ""
        return f"The transfer with {self.repo} failed: {error}. {reason}".strip()
