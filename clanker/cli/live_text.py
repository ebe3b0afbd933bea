"""A live display, on a terminal, of text that is being generated."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clanker.console.log import printable

if TYPE_CHECKING:
    from clanker.inference.generation import Generation


@contextmanager
def live_text(
    shown: bool, *, new_only: bool
) -> Iterator[Callable[[Sequence["Generation"]], None] | None]:
    """Yields what a generator calls after each pass. The display is erased at the end."""
    if not shown:
        yield None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(transient=True, refresh_per_second=12) as live:
        room = live.console.width * live.console.height // 2
        drafts = itertools.count()  # the first is drawn at once, and the others by the clock

        def show(generations: Sequence["Generation"]) -> None:
            text = "\n\n".join(each.draft(new_only=new_only) for each in generations)
            live.update(Text(printable(text)[-room:]), refresh=next(drafts) == 0)

        yield show
