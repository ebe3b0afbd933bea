"""Line charts and heat maps as SVG text. Every label is escaped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

COLOURS = ("#1f6fb2", "#d1601a", "#2a8c4a", "#a03cb0", "#8a6d1f", "#c2334d")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 300, 58, 28, 34, 44
_LABEL_GAP = 28

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[Point]
    colour: int = 0
    dashed: bool = False


@dataclass(frozen=True)
class Mark:
    """A vertical rule."""

    x: float
    label: str
    solid: bool = False


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    marks: Sequence[Mark] = (),
    *,
    log_x: bool = False,
    legend: bool = False,
) -> str:
    points = [point for line in lines for point in line.points]
    if not points:
        return ""
    xs, ys = zip(*points, strict=True)
    x_ticks = sorted(set(xs)) if log_x else _ticks(0, max(xs))
    y_ticks = _ticks(min(ys), max(ys))
    warp: Callable[[float], float] = math.log if log_x else float
    to_x = _scale(warp(x_ticks[0]), warp(x_ticks[-1]), _LEFT, _WIDTH - _RIGHT)
    to_y = _scale(y_ticks[0], y_ticks[-1], _HEIGHT - _BOTTOM, _TOP)
    parts = [_text(_WIDTH / 2, _HEIGHT - 6, x_label)]
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {to_y(tick):.1f}H{_WIDTH - _RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(_LEFT - 6, to_y(tick) + 4, _number(tick), "end"))
    labelled_at = -math.inf
    for tick in x_ticks:
        if (x := to_x(warp(tick))) - labelled_at >= _LABEL_GAP:
            label, labelled_at = f"{tick:,.0f}" if log_x else _number(tick), x
            parts.append(_text(x, _HEIGHT - _BOTTOM + 16, label))
    for mark in marks:
        parts.append(
            f'<path d="M{to_x(warp(mark.x)):.1f} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="#888"'
            f"{'' if mark.solid else _DOTS}><title>{escape(mark.label)}</title></path>"
        )
    for number, line in enumerate(lines):
        colour = COLOURS[line.colour % len(COLOURS)]
        places = [(to_x(warp(x)), to_y(y)) for x, y in line.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"'
            f"{_DASHES * line.dashed}><title>{escape(line.label)}</title></polyline>"
        )
        if len(places) < 30:
            parts += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>' for x, y in places
            ]
        if legend:
            parts.append(
                _text(_WIDTH - _RIGHT - 4, _TOP + 16 * (number + 1), line.label, "end", colour)
            )
    return _svg(title, parts)


def heat_map(
    title: str, columns: Sequence[str], rows: Sequence[str], values: Sequence[Sequence[float]]
) -> str:
    """`values` are shares, by row and then by column."""
    width = (_WIDTH - _LEFT - _RIGHT) / len(columns)
    height = (_HEIGHT - _TOP - _BOTTOM) / len(rows)
    parts = [
        _text(_LEFT + (index + 0.5) * width, _HEIGHT - _BOTTOM + 16, label)
        for index, label in enumerate(columns)
    ]
    for row, (label, shares) in enumerate(zip(rows, values, strict=True)):
        top = _TOP + row * height
        parts.append(_text(_LEFT - 6, top + height / 2 + 4, label, "end"))
        for column, share in enumerate(shares):
            left = _LEFT + column * width
            parts.append(
                f'<rect x="{left:.1f}" y="{top:.1f}" width="{width - 1:.1f}" '
                f'height="{height - 1:.1f}" fill="{COLOURS[0]}" '
                f'fill-opacity="{0.06 + 0.94 * share:.2f}"/>'
            )
            colour = "#fff" if share > 0.6 else "#222"
            parts.append(
                _text(left + width / 2, top + height / 2 + 4, f"{share:.0%}", colour=colour)
            )
    return _svg(title, parts)


_DOTS, _DASHES = ' stroke-dasharray="2 3"', ' stroke-dasharray="5 3"'


def _svg(title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="#fff"/>'
        f'<text x="{_LEFT}" y="18" font-size="14" font-weight="bold">{escape(title)}</text>'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#444") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _scale(low: float, high: float, start: float, stop: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / ((high - low) or 1) * (stop - start)


def _ticks(low: float, high: float) -> list[float]:
    span = (high - low) or abs(high) / 10 or 1.0
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _number(value: float) -> str:
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= scale:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"
