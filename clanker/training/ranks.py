"""The processes that train together. One GPU is the case of one rank.

Rank 0 alone owns the run's folder and its mirror, so nodes need no shared disk. torch is imported
only where it is used, so that one rank can refuse a command without waiting for it to load.
"""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from clanker.errors import ClankerError, UsageError
from clanker.system.processes import RENDEZVOUS_VARIABLE

if TYPE_CHECKING:
    import numpy as np

_TIMEOUT = timedelta(hours=3)  # for rank 0 to download; the supervisor notices a hung rank


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Ranks":
        """As torchrun and our launcher set it."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        return cls(*(int(os.environ.get(n, 0)) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self, cuda: bool) -> Iterator[None]:
        """Be a member of the process group."""
        if self.count == 1:
            yield
            return
        import torch
        import torch.distributed as dist

        if cuda:
            torch.cuda.set_device(self.local_rank)
        # No Python handler runs while we wait for the others, who may never come.
        before = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGTERM)}
        backend, address = "cpu:gloo,cuda:nccl" if cuda else "gloo", os.getenv(RENDEZVOUS_VARIABLE)
        dist.init_process_group(backend, address, _TIMEOUT, self.count, self.rank)
        for number, handler in before.items():
            signal.signal(number, handler)
        yield
        dist.destroy_process_group()

    def explain(self, error: BaseException) -> BaseException:
        """`error`, or a plain message if it only means that another rank is gone."""
        if self.count > 1 and isinstance(error, RuntimeError):
            import torch.distributed as dist

            if "Connection" in str(error) or isinstance(error, dist.DistError):
                return ClankerError(
                    "Another rank has ended. The same command goes on from the last checkpoint."
                )
        return error

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block is raised on its own rank, and ends the others quietly."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False):
            raise SystemExit(UsageError.exit_code if self.leads else 0)

    def any(self, value: bool) -> bool:
        """Whether `value` is true on some rank."""
        return value if self.count == 1 else bool(self.gather([value]).any())

    def share_of(self, count: int) -> range:
        """This rank's part of `count` things. It may be empty."""
        each, extra = divmod(count, self.count)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def gather(self, values: "Sequence[float] | np.ndarray") -> "np.ndarray":
        """Every rank's values, as [ranks, values], alike on every rank."""
        import numpy as np

        table = np.zeros((self.count, len(values)))
        table[self.rank] = values
        if self.count > 1:
            import torch

            torch.distributed.all_reduce(torch.from_numpy(table))
        return table

    def from_leader(self, value: Any) -> Any:
        """Rank 0's `value`, on every rank."""
        values = [value]
        if self.count > 1:
            import torch

            torch.distributed.broadcast_object_list(values, 0, device=torch.device("cpu"))
        return values[0]
