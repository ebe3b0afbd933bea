"""The HTML report. It has no script, fetches nothing, and shows what a run supplies as text."""

import itertools
import statistics
from collections.abc import Sequence
from html import escape
from pathlib import Path

from clanker.console.log import format_duration, printable
from clanker.evaluation.default_tasks import published_rows
from clanker.monitoring.charts import COLOURS, Line, Mark, line_chart
from clanker.recipe.objectives import KINDS
from clanker.run_control.ancestry import Ancestry
from clanker.run_control.listing import run_row, score_rows
from clanker.run_control.view import RunView, differing_settings
from clanker.run_folder.costs import sessions_in
from clanker.run_folder.measured_speed import describe_speed
from clanker.run_folder.metrics import Event, of_kind

_POINTS_PER_LINE = 150
_SAMPLES_SHOWN = 8
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 1160px; padding: 0 1em; color: #222; background: #fff }}
.charts {{ display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }}
.table {{ overflow-x: auto }} table {{ border-collapse: collapse; width: 100% }}
th, td {{ border-bottom: 1px solid #ddd; padding: .35em .7em; text-align: left; vertical-align: top }}
pre {{ margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }}
b {{ background: #eef3f8 }} h1, h2 {{ overflow-wrap: anywhere }}
</style>
<h1>{title}</h1>
{body}
</html>
"""  # noqa: E501


def page(title: str, body: str) -> str:
    return _PAGE.format(title=escape(printable(title)), body=body)


def chart_grid(charts: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def render(runs: Sequence[RunView], verdict: str, ancestries: Sequence[Ancestry] = ()) -> str:
    body = [_summary(runs), _comparison(runs, verdict), *map(_ancestry, ancestries)]
    ancestors = [run for ancestry in ancestries for run in ancestry.runs]
    body += [_scores([*ancestors, *runs]), chart_grid(_charts(runs))]
    body.append(
        "<p>Dotted rules are the starts of stages, and solid ones of sessions. Each stage has its "
        "own objective, so its training loss is a line of its own: only the validation bound "
        "compares across stages. Costs are estimates, from the hourly price and the whole time of "
        "every session, those that were killed or rolled back included.</p>"
    )
    for run in runs:
        notes = [*run.status.warnings, *([describe_speed(run.speed)] if run.speed else [])]
        body += [f"<p>{_text(run.status.name)}: {_text(note)}</p>" for note in notes]
        body += [_samples(run), _sessions(run)]
    return page(", ".join(run.status.name for run in runs), "\n".join(body))


def _text(value: object) -> str:
    return escape(printable(str(value)))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return (
        f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
    )


def _summary(runs: Sequence[RunView]) -> str:
    columns, rows = ["State", "Progress", "Budget", "Step", "Tokens", "Time", "Bound", "Cost"], []
    for colour, row in zip(itertools.cycle(COLOURS), map(run_row, runs)):
        name = f'<span style="color:{colour}">■</span> {_text(row["Run"])}'
        rows.append([name, *(_text(row[column]) for column in columns)])
    return table(["Run", *columns], rows)


def _comparison(runs: Sequence[RunView], verdict: str) -> str:
    parts = [f"<p>{_text(verdict)}</p>"] if verdict else []
    if differences := differing_settings([run.settings for run in runs]):
        header = ["Setting", *(_text(run.status.name) for run in runs)]
        rows = [
            [_text(name), *("" if value is None else _text(value) for value in values)]
            for name, values in differences.items()
        ]
        parts.append(f"<h2>Settings that differ</h2>{table(header, rows)}")
    return "".join(parts)


def _ancestry(ancestry: Ancestry) -> str:
    runs = ancestry.runs
    if len(runs) == 1 and ancestry.is_whole:
        return ""
    columns = ["Run", "Recipe", "Tokens", "Time", "Bound", "Cost"]
    rows = [
        [
            *(_text(run_row(run)[column]) for column in columns),
            _text(", ".join(run.recipe.data.source or ())),
        ]
        for run in runs
    ]
    cost = "no price" if ancestry.dollars is None else f"${ancestry.dollars:,.2f}"
    if ancestry.dollars is not None and not all(run.is_priced for run in runs):
        cost += ", and sessions with no price"
    tokens = sum(run.status.tokens for run in runs)
    seconds = sum(run.status.hours_charged for run in runs) * 3600
    rows.append(["Total", "", f"{tokens:,}", format_duration(seconds), "", cost, ""])
    origin = f"It began from {ancestry.origin}" if ancestry.origin else "It began from scratch"
    if not ancestry.is_whole:
        origin += ", whose run is not here, so the total leaves that out"
    return (
        f"<h2>The runs that made {_text(runs[-1].status.name)}</h2>"
        f"{table([*columns, 'Data'], rows)}<p>{_text(origin)}. Each run is shown as it stands "
        "now, and a bound is on that run's own data.</p>"
    )


def _scores(runs: Sequence[RunView]) -> str:
    named: dict[str, RunView] = {}
    for run in {run.record.id: run for run in runs}.values():
        name = run.status.name
        named[f"{name} ({run.record.id[:6]})" if name in named else name] = run
    parts = [
        f"<p>{_text(name)}: {_text(run.beside_parent)}</p>"
        for name, run in named.items()
        if run.beside_parent
    ]
    for rows in (score_rows(named), published_rows(runs[-1].task_scores)):
        if rows:
            header, *cells = ([_text(cell) for cell in row] for row in rows)
            parts.append(table(header, cells))
    return f"<h2>Scores</h2>{''.join(parts)}" if parts else ""


def write_report(
    runs: Sequence[RunView], verdict: str, path: Path, ancestries: Sequence[Ancestry] = ()
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render(runs, verdict, ancestries), encoding="utf-8", errors="replace")


def _charts(runs: Sequence[RunView]) -> list[str]:
    titles = {
        "val_nelbo": "Validation bound, nats per token",
        "val_tokens_per_pass": "Tokens a pass, on held-out prompts",
        "loss": "Training loss, by stage",
        "tokens_per_second": "Tokens per second",
        "lr": "Learning rate",
        "grad_norm": "Gradient norm",
        "mfu": "MFU",
    }
    lines: dict[str, list[Line]] = {key: [] for key in titles}
    marks = []
    for number, run in enumerate(runs):
        name, steps = printable(run.status.name), of_kind(run.events, "step")
        tokens_at = {0: 0} | {step["step"]: step["tokens"] for step in steps}
        scored = (e for e in run.events if e.get(run.score_key) and e["step"] in tokens_at)
        lines[run.score_key].append(
            Line(name, [(tokens_at[e["step"]], e[run.score_key]) for e in scored], number)
        )
        for stage, group in itertools.groupby(steps, lambda step: step["stage"]):
            part = list(group)
            label = f"{name}: stage {stage}, {part[0]['objective']}"
            if stage > 1:
                marks.append(Mark(part[0]["tokens"], label))
            for key in list(titles)[2:]:
                dashed = key == "loss" and not KINDS[part[0]["objective"]].denoises
                lines[key].append(Line(label, _smoothed(part, key, len(steps)), number, dashed))
        resumed = (
            s["step"] for s, _ in sessions_in(run.events) if s["step"] and s["step"] in tokens_at
        )
        marks += [Mark(tokens_at[step], f"{name}: a session", solid=True) for step in resumed]
    charts = []
    for key, title in titles.items():
        end = max((x for line in lines[key] for x, _ in line.points), default=0)
        charts.append(line_chart(title, lines[key], "tokens", [m for m in marks if m.x <= end]))
    return charts


def _smoothed(steps: list[Event], key: str, total: int) -> list[tuple[float, float]]:
    known = [step for step in steps if step.get(key) is not None]
    size = total // _POINTS_PER_LINE + 1
    groups = (known[start : start + size] for start in range(0, len(known), size))
    return [(group[-1]["tokens"], statistics.fmean(s[key] for s in group)) for group in groups]


def _samples(run: RunView) -> str:
    events = [event for event in of_kind(run.events, "validation") if event.get("samples")]
    if not events:
        return ""
    shown = events[:: -(len(events) // _SAMPLES_SHOWN + 1)][::-1]
    rows = [
        [
            f"{event['step']:,}",
            *(
                f"<pre><b>{_text(s['prompt'])}</b>{_text(s['text'])}</pre>"
                for s in event["samples"]
            ),
        ]
        for event in shown
    ]
    header = ["Step", *(f"Prompt {number}" for number in range(1, len(rows[0])))]
    kind, note = run.recipe.stages[-1].kind, ""
    if kind.denoises and kind.has_causal_mode and not run.recipe.drafter:
        note = "<p>These are by diffusion. Left to right, as in chat, it usually writes better.</p>"
    return f"<h2>Samples of {_text(run.status.name)}</h2>{note}{table(header, rows)}"


def _sessions(run: RunView) -> str:
    rows = [
        [
            f"{session['step']:,}",
            format_duration(seconds),
            _text(f"{session['ranks']} x {session['hardware']}"),
            _text(", ".join(" ".join(pair) for pair in session["versions"].items())),
            _text(session["commit"] or ""),
            f"<pre>{_text(session['command'])}</pre>",
        ]
        for session, seconds in sessions_in(run.events)
    ]
    header = ["From step", "Time", "Hardware", "Versions", "Commit", "Command"]
    return f"<h2>Sessions of {_text(run.status.name)}</h2>{table(header, rows)}"
