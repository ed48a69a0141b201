"""Line and bar plots as inline SVG. The page's style sheet gives the colours."""

import math
from html import escape
from typing import NamedTuple

from .markup import Html, element, joined

WIDTH = 520
HEIGHT = 250
# The edges of the area that the data fills.
LEFT = 80
RIGHT = WIDTH - 26
TOP = 28  # above it stands the label of a mark
BOTTOM = HEIGHT - 46
MOST_POINTS = 800
MOST_DOTS = 20
Point = tuple[float, float]


class Series(NamedTuple):
    label: str
    style: str  # CSS classes; "bars" draws bars, and "band" fills the outline that the points give
    points: list[Point]


class Mark(NamedTuple):
    """A vertical line with a label."""

    x: float
    label: str


class Frame(NamedTuple):
    """The values at the edges of the plot."""

    x_low: float
    x_high: float
    y_low: float
    y_high: float

    def across(self, x: float) -> float:
        return round(LEFT + (x - self.x_low) / (self.x_high - self.x_low) * (RIGHT - LEFT), 1)

    def down(self, y: float) -> float:
        return round(TOP + (self.y_high - y) / (self.y_high - self.y_low) * (BOTTOM - TOP), 1)

    def outline(self, points: list[Point]) -> str:
        return " ".join(f"{self.across(x)},{self.down(y)}" for x, y in points)


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round values that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low -= abs(low) / 10
        high += abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= high - low)
    if whole:
        gap = max(gap, 1)
    return [i * gap for i in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def thinned(points: list[Point]) -> list[Point]:
    """Keeps the lowest and highest of each stretch, so that a long run's spikes stay and its page stays small."""
    if len(points) <= MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / MOST_POINTS)
    kept = []
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        heights = [y for _, y in stretch]
        places = {heights.index(min(heights)), heights.index(max(heights))}
        kept += [stretch[place] for place in sorted(places)]
    return kept


def axes(frame: Frame, x_label: str, x_ticks: list[float], y_ticks: list[float]) -> list[str]:
    parts = [f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 5}">{escape(x_label)}</text>']
    for x in x_ticks:
        if frame.x_low <= x <= frame.x_high:
            parts.append(f'<text x="{frame.across(x)}" y="{BOTTOM + 20}">{x:g}</text>')
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {frame.down(y)}H{RIGHT}"/>')
        parts.append(f'<text class="y" x="{LEFT - 7}" y="{frame.down(y) + 4}">{y:.5g}</text>')
    return parts


def marks(frame: Frame, series: Series) -> list[str]:
    _, style, points = series
    if style == "bars":
        width = round(0.7 * (frame.across(1) - frame.across(0)), 1)
        strokes = "".join(f"M{frame.across(x)} {frame.down(0)}V{frame.down(y)}" for x, y in points)
        return [f'<path class="bars" style="stroke-width:{width}" d="{strokes}"/>']
    if style.startswith("band"):
        return [f'<polygon class="{style}" points="{frame.outline(thinned(points))}"/>']
    parts = [f'<polyline class="{style}" points="{frame.outline(thinned(points))}"/>']
    if len(points) <= MOST_DOTS:
        parts += [f'<circle class="{style}" cx="{frame.across(x)}" cy="{frame.down(y)}" r="3"/>' for x, y in points]
    return parts


def base_line(frame: Frame) -> list[str]:
    zero = frame.down(0)
    parts = [f'<path class="zero" d="M{LEFT} {zero}H{RIGHT}"/>']
    if zero < BOTTOM:
        parts.append(f'<path class="harm" d="M{LEFT} {zero}H{RIGHT}V{BOTTOM}H{LEFT}"/>')
    return parts


def marked(frame: Frame, mark: Mark) -> list[str]:
    x = frame.across(mark.x)
    label_x = min(x, WIDTH - 40)
    return [
        f'<path class="mark" d="M{x} {TOP - 6}V{BOTTOM}"/>',
        f'<text class="note" x="{label_x}" y="{TOP - 11}">{escape(mark.label)}</text>',
    ]


def plot(
    title: str, x_label: str, all_series: list[Series], shows_gains: bool = False, mark: Mark | None = None
) -> Html:
    """Nothing, if there is no point to draw."""
    all_series = [one._replace(points=[(x, y) for x, y in one.points if math.isfinite(y)]) for one in all_series]
    all_series = [series for series in all_series if series.points]
    if not all_series:
        return Html()
    xs = [x for series in all_series for x, _ in series.points]
    ys = [y for series in all_series for _, y in series.points]
    has_bars = any(series.style == "bars" for series in all_series)
    if mark:
        xs.append(mark.x)
    if has_bars or shows_gains:
        ys.append(0)
    x_ticks = ticks(min(xs), max(xs), whole=all(isinstance(x, int) for x in xs))
    y_ticks = ticks(min(ys), max(ys))
    frame = Frame(min(x_ticks), max(x_ticks), min(y_ticks), max(y_ticks))
    if has_bars:
        frame = frame._replace(x_low=min(xs) - 0.6, x_high=max(xs) + 0.6)

    parts = axes(frame, x_label, x_ticks, y_ticks)
    if shows_gains:
        parts += base_line(frame)
    if mark:
        parts += marked(frame, mark)
    for series in all_series:
        parts += marks(frame, series)
    svg = Html(f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>')
    legend = [element("span", series.label, series.style) for series in all_series if series.label]
    if shows_gains and frame.y_low < 0:
        legend.append(element("span", "worse than the base model", "harm"))
    return element("figure", joined([element("figcaption", joined([title, *legend])), svg]))
