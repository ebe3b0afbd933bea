"""The options of `clanker serve`, and the server's limits."""

import ipaddress
import re
from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.options import COUNT, FiniteRange, Lines, WholeNumber, option

PORT = WholeNumber(0, 65_535)
MAX_BODY_BYTES = 2**21
MAX_NEW_TOKENS = 4096
MAX_CHOICES = 64  # in one request: its prompts times `n`
MAX_BLOCK_LEN = 256
MAX_GAPS = 64
MAX_PARAMETERS = 128
MAX_ITEMS = 2048  # in a parameter, such as the messages
MAX_VALUES = 50_000  # in all parameters but the prompt, at any depth

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class ListenOptions:
    host: str = option(
        "The address to listen on. Any but loopback needs --api-key.", default="127.0.0.1"
    )
    port: int = option("The port; 0 takes a free one.", PORT, default=8000)
    api_key: str | None = option(
        "The key that clients must send. CLANKER_API_KEY keeps it out of the list of processes.",
        metavar="KEY",
        hide_input=True,
    )

    allow_origin: tuple[str, ...] | None = option(
        "Also answer web pages from this origin, and requests to its host. Repeatable; * is all.",
        Lines(),
        multiple=True,
        metavar="URL",
    )
    grace_seconds: float = option(
        "How long replies under way may go on after a signal.", FiniteRange(min=0), default=5.0
    )

    @property
    def origins(self) -> list[str]:
        return [origin.strip().lower().removesuffix("/") for origin in self.allow_origin or ()]

    def check(self) -> None:
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise UsageError(
                    f"--allow-origin takes an address with no path, such as "
                    f"http://localhost:3000, and not {origin}."
                )
        if not is_loopback(self.host) and not self.api_key:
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
