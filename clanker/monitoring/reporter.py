"""A session's progress, sent to metrics.jsonl, the log, a live display, trackers and a callback."""

import dataclasses
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from clanker import _CHECKOUT, __version__
from clanker.console.log import format_bytes, format_duration, log, redact
from clanker.devices.fallbacks import Fallbacks
from clanker.devices.gpu_specs import card_named
from clanker.monitoring.step_report import OnStep, StepReport
from clanker.monitoring.trackers import Trackers
from clanker.recipe.budget import Counters
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.run_folder.metrics import MetricsFile
from clanker.run_folder.run import METRICS_FILE


class Reporter:
    def __init__(
        self,
        run: OpenRun,
        options: SessionOptions,
        hardware: str,
        ranks: int,
        session_line: Callable[[], str],
        on_step: OnStep | None,
    ) -> None:
        """`session_line` gives the time left, the last save and the mirror."""
        self._run = run
        self._session_line, self._on_step = session_line, on_step
        self._log_every = options.log_every
        self._metrics = MetricsFile(run.folder.path / METRICS_FILE)
        self._metrics.rewind(run.counters.step, drop_validation=run.owes_validation)
        self._first = (run.counters, run.budget_schedule.progress(run.counters))  # for the ETA
        self._trackers = Trackers(options.tracker or (), run)
        self._display = _Display()
        self.stop_requested = False
        card = card_named(hardware)
        self._peak_flops = card.peak_tflops * 1e12 * ranks if card else 0.0
        self._metrics.add(
            "session",
            run.counters.step,
            command=redact(shlex.join(sys.argv)),
            versions={
                "clanker": __version__,
                "torch": torch.__version__,
                "python": platform.python_version(),
            },
            commit=_commit(),
            hardware=hardware,
            ranks=ranks,
            dollars_per_hour=options.dollars_per_hour or (card and card.dollars_per_hour * ranks),
        )

    def step(
        self,
        report: StepReport,
        flops: float,
        memory_bytes: int,
        counters: Counters,
        fallbacks: Fallbacks,
    ) -> None:
        extras: dict[str, Any] = {"fallbacks": fallbacks} if fallbacks else {}
        if self._peak_flops:
            extras["mfu"] = flops / report.seconds / self._peak_flops
        extras["memory_bytes"] = memory_bytes
        values = {**dataclasses.asdict(report), **extras}
        self._trackers.add(self._metrics.add("step", **values))
        if report.skipped:
            log.warning("Step %d is skipped: its gradient is not finite.", report.step)
        due = report.step % self._log_every == 0 or report.step == self._first[0].step + 1
        if due or self._display.is_live:
            figures, eta = self._figures(report, extras), self._eta(report, counters)
            self._display.show(report.progress, figures, eta)
            if due:
                log.info("%s | %s", figures, eta, extra={"on_display": self._display.is_live})
        if self._on_step is not None and self._on_step(report) is False:
            self.stop_requested = True

    def answers(self, counters: Counters, done: int, prompts: int, rate: float) -> None:
        """After a step in which a drafter's parent answered prompts, at `rate` tokens a second."""
        self._metrics.add("answers", counters.step, answers=done, tokens_per_second=rate)
        self._first = (counters, 0.0)
        what = f"{done:,} of {prompts:,} prompts" if done else "the held-out prompts"
        log.info(
            "step %d  the parent has answered %s  %s tok/s | %s",
            *(counters.step, what, f"{rate:,.0f}", self._session_line()),
        )

    def validation(self, step: int, values: dict[str, Any], samples: list[dict[str, str]]) -> None:
        self._trackers.add(self._metrics.add("validation", step, **values, samples=samples))
        if "val_tokens_per_pass" in values:
            log.info(
                "Step %d: %.2f ± %.2f tokens a pass on held-out prompts.",
                *(step, values["val_tokens_per_pass"], values["val_stderr"]),
            )
        elif "val_nelbo" in values:
            bound = (values["val_nelbo"], values["val_stderr"], values["val_bits_per_byte"])
            exact = values.get("val_causal_loss", bound[0])
            beside = "" if exact == bound[0] else f" Left to right, its loss is {exact:.3f}."
            log.info(
                "Step %d: validation bound %.3f ± %.3f nats, %.3f bits per byte.%s",
                *(step, *bound, beside),
            )
        else:
            log.info("Step %d: validation next-token loss %.3f.", step, values["val_causal_loss"])

    def parent(self, scores: dict[str, Any]) -> None:
        self._metrics.add("parent", 0, scores=scores)
        log.info(
            "The parent's loss is %.3f on the validation data, and %.3f on general text.",
            *(scores["validation"]["loss"], scores["general"]["loss"]),
        )

    def rewind(self, counters: Counters, progress: float) -> None:
        """After a rollback."""
        self._metrics.rewind(counters.step)
        self._first = (counters, progress)

    def close_display(self) -> None:
        self._display.close()

    def close(self) -> None:
        self._metrics.flush()
        self._display.close()
        self._trackers.close()

    def _figures(self, report: StepReport, extras: dict[str, Any]) -> str:
        parts = [
            f"step {report.step}",
            f"stage {report.stage}/{len(self._run.recipe.stages)} {report.objective}",
            f"loss {report.loss:.3f}",
            f"grad {report.grad_norm:.2f}",
            f"lr {report.lr:.2g}",
            f"{report.tokens_per_second:,.0f} tok/s",
        ]
        if "mfu" in extras:
            parts.append(f"MFU {extras['mfu']:.0%}")
        return "  ".join([*parts, format_bytes(extras["memory_bytes"])])

    def _eta(self, report: StepReport, counters: Counters) -> str:
        start, start_progress = self._first
        gained = report.progress - start_progress
        left = (counters.seconds - start.seconds) * (1 - report.progress) / max(gained, 1e-12)
        return f"{report.progress:.1%}, budget left {format_duration(left)}, {self._session_line()}"


def _commit() -> str | None:
    if _CHECKOUT is None or not (_CHECKOUT / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(_CHECKOUT), "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


class _Display:
    """The live view on a terminal. Anywhere else it shows nothing."""

    def __init__(self) -> None:
        self.is_live = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
        self._live: Any = None

    def show(self, progress: float, *lines: str) -> None:
        if not self.is_live:
            return
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), redirect_stdout=False)
            self._live.start()
        bar = ProgressBar(total=1, completed=progress, width=60)
        self._live.update(Group(*map(Text, lines), bar))

    def close(self) -> None:
        if self._live is not None:
            with suppress(OSError, ValueError):  # the terminal may be gone
                self._live.stop()
            self._live = None
