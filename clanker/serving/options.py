"""The options of `clanker serve`, and the server's limits."""

import ipaddress
from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.options import COUNT, WholeNumber, option

MAX_BODY_BYTES = 2**21
MAX_NEW_TOKENS = 4096
MAX_CHOICES = 64  # in one request: its prompts times `n`


@dataclass(frozen=True)
class ListenOptions:
    host: str = option(
        "The address to listen on. Any but loopback needs --api-key.", default="127.0.0.1"
    )
    port: int = option("The port; 0 takes a free one.", WholeNumber(0, 65_535), default=8000)
    api_key: str | None = option(
        "The key that clients must send. CLANKER_API_KEY keeps it out of the list of processes.",
        metavar="KEY",
        hide_input=True,
    )

    def check(self) -> None:
        try:
            is_loopback = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_loopback = self.host == "localhost"
        if not is_loopback and not self.api_key:
            raise UsageError(
                f"--host {self.host} can be reached from other machines, so it needs a key. Set "
                "CLANKER_API_KEY, or give --api-key."
            )


@dataclass(frozen=True)
class CapacityOptions:
    max_batch: int = option("Maximum sequences decoded together.", COUNT, default=32)
    max_queue: int = option("Maximum sequences waiting in the queue.", COUNT, default=256)
    context: int | None = option(
        "Maximum tokens in a prompt.", COUNT, if_unset="what the model was trained for"
    )
