"""The cards that we know: memory, speed and price. A card not listed shows no MFU and no cost."""

import re
from dataclasses import dataclass, replace

from clanker.errors import UsageError

# Modal's list prices as reported in June 2026, and the H100's in December, in dollars an hour.
CORE_DOLLARS = 0.047
GIB_DOLLARS = 0.008
EGRESS_DOLLARS_PER_GIB = 0.04  # since October 2026
FREE_EGRESS_GIB = 1024  # on the starter plan


@dataclass(frozen=True)
class Card:
    name: str  # as Modal spells it, if it has the card
    memory_gb: int  # as it is sold, which is more than a program gets
    memory_gib: float  # torch's `total_memory` in its users' reports, rounded down
    peak_tflops: float  # dense, in 16 bits with sums in fp32
    dollars_per_hour: float
    most_per_machine: int = 8
    on_modal: bool = True  # if not, the price is a typical one on rental marketplaces
    has_bf16: bool = True


CARDS = {
    card.name: card
    for card in (
        Card("T4", 16, 14.5, 65, 0.59, has_bf16=False),
        Card("L4", 24, 21.9, 121, 0.80),
        Card("A10", 24, 21.9, 70, 1.10, most_per_machine=4),  # Modal may give this slower A10G
        Card("L40S", 48, 44.3, 362, 1.95),
        Card("A100-40GB", 40, 39.3, 312, 2.10),
        Card("A100-80GB", 80, 79.1, 312, 2.50),
        Card("RTX-PRO-6000", 96, 94.9, 500, 3.03),
        Card("H100", 80, 79.1, 989, 4.29),
        Card("H200", 141, 139.7, 989, 4.54),
        Card("B200", 180, 178.3, 2250, 6.25),
        Card("B300", 288, 267.6, 2250, 7.10),
        Card("RTX-3090", 24, 23.5, 71, 0.22, on_modal=False),
        Card("RTX-4090", 24, 23.4, 165, 0.40, on_modal=False),
        Card("RTX-5090", 32, 31.3, 209, 0.70, on_modal=False),
        Card("RTX-A4000", 16, 15.6, 77, 0.17, on_modal=False),
        Card("RTX-A5000", 24, 23.5, 111, 0.25, on_modal=False),
        Card("RTX-A6000", 48, 47.4, 155, 0.50, on_modal=False),
        Card("RTX-6000-ADA", 48, 47.3, 364, 0.77, on_modal=False),
        Card("A40", 48, 44.3, 150, 0.44, on_modal=False),
    )
}
TPU_V5E = Card("TPU-v5e", 16, 15.7, 197, 0.0, on_modal=False)  # a chip, on a free notebook
DEFAULT_GPU = "A100-80GB"
_ALIASES = {"A100": "A100-40GB", "A10G": "A10"}
# Modal never upgrades the first to an H200, and may upgrade the second to a B300, at these prices.
_UPGRADE_CHOICES = {"H100!": "H100", "B200+": "B200"}
_VARIANT_TFLOPS = {  # by words of the driver's name
    ("H100", "PCIE"): 756.0,
    ("H100", "NVL"): 835.0,
    ("H200", "NVL"): 835.0,
    ("A10",): 125.0,
}


def parse_gpu(text: str, *, on_modal: bool = True) -> tuple[Card, int]:
    """`H100:8` is eight of them. `RTX 4090`, `rtx4090` and `4090` are one card."""
    name, colon, count = text.upper().partition(":")
    name = (_ALIASES | _UPGRADE_CHOICES).get(name, name)
    card = next((card for card in CARDS.values() if _bare(card.name) == _bare(name)), None)
    if card is None or (on_modal and not card.on_modal):
        offered = [card.name for card in CARDS.values() if card.on_modal or not on_modal]
        cause = f"Modal has no {card.name}" if card else f"Unknown GPU {text!r}"
        names = [*offered, *_UPGRADE_CHOICES] if on_modal else offered
        advice = "" if on_modal else " Other cards train too: plan with the nearest of these."
        raise UsageError(f"{cause}. The GPUs are {', '.join(names)}.{advice}")
    if colon and not (count.isdecimal() and 1 <= int(count) <= card.most_per_machine):
        raise UsageError(f"--gpu {text}: the count must be from 1 to {card.most_per_machine}.")
    return card, int(count or 1)


def _bare(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|RTX|[\s_-]", "", name)


def name_on_modal(text: str) -> str:
    """What to ask Modal for."""
    card, count = parse_gpu(text)
    asked = text.upper().partition(":")[0]
    name = asked if asked in _UPGRADE_CHOICES else card.name
    return f"{name}:{count}" if count > 1 else name


def card_named(device_name: str) -> Card | None:
    """For a name as the driver gives it, such as `NVIDIA A100-SXM4-80GB`."""
    words = set(device_name.upper().replace("-", " ").split())
    if words == {"TPU", "V5", "LITE"}:
        return TPU_V5E
    names = words | {_ALIASES.get(word, word) for word in words}
    card = next((c for c in CARDS.values() if names >= set(c.name.split("-"))), None)
    if card is None or words & {"MIG", "LAPTOP"}:
        return None
    own = (tflops for variant, tflops in _VARIANT_TFLOPS.items() if words >= set(variant))
    return replace(card, peak_tflops=next(own, card.peak_tflops))
