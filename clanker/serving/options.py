"""The options of `clanker serve`, and the server's limits."""

import ipaddress
from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.options import COUNT, WholeNumber, option

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_BATCH = 32
DEFAULT_QUEUE = 256

MOST_BODY_BYTES = 2**21
MOST_NEW_TOKENS = 4096
MOST_CHOICES = 64  # in one request: its prompts times `n`


@dataclass(frozen=True)
class ListenOptions:
    host: str | None = option(
        "The address to listen on. Any but loopback needs --api-key.", default=DEFAULT_HOST
    )
    port: int | None = option(
        "The port; 0 takes a free one.", WholeNumber(0, 65_535), default=str(DEFAULT_PORT)
    )
    api_key: str | None = option(
        "The key that clients must send. CLANKER_API_KEY keeps it out of the list of processes.",
        metavar="KEY",
        hide_input=True,
    )

    def check(self) -> None:
        host = self.host or DEFAULT_HOST
        try:
            is_loopback = ipaddress.ip_address(host).is_loopback
        except ValueError:
            is_loopback = host == "localhost"
        if not is_loopback and not self.api_key:
            raise UsageError(
                f"--host {host} can be reached from other machines, so it needs a key. Set "
                "CLANKER_API_KEY, or give --api-key."
            )


@dataclass(frozen=True)
class CapacityOptions:
    max_batch: int | None = option(
        "The most sequences that are decoded together.", COUNT, default=str(DEFAULT_BATCH)
    )
    max_queue: int | None = option(
        "The most sequences that may wait for a place.", COUNT, default=str(DEFAULT_QUEUE)
    )
    context: int | None = option(
        "The most tokens in a prompt.", COUNT, default="what the model was trained for"
    )
