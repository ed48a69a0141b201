"""Line and bar plots as inline SVG. The page's style sheet gives the colours."""

import math
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 250, 62, 16, 10, 42
MOST_POINTS = 800
Point = tuple[float, float]


class Series(NamedTuple):
    label: str
    style: str  # a CSS class; "bars" draws bars
    points: list[Point]


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round values that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 10 if low else 0), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= high - low)
    gap = max(gap, 1) if whole else gap
    return [i * gap for i in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def thinned(points: list[Point]) -> list[Point]:
    """Keeps the lowest and highest of each stretch, so that a long run's spikes stay and its page stays small."""
    if len(points) <= MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (sorted(points[at : at + size], key=lambda point: point[1]) for at in range(0, len(points), size))
    return sorted({point for stretch in stretches for point in (stretch[0], stretch[-1])})


def plot(title: str, x_label: str, all_series: list[Series], empty: str = "Nothing yet.") -> str:
    all_series = [series for series in all_series if series.points]
    if not all_series:
        return f'<figure><figcaption>{escape(title)}</figcaption><p class="faint">{escape(empty)}</p></figure>'
    xs, ys = zip(*(point for series in all_series for point in series.points), strict=True)
    bars = all_series[0].style == "bars"
    x_ticks = ticks(min(xs), max(xs), whole=all(isinstance(x, int) for x in xs))
    y_ticks = ticks(0 if bars else min(ys), max(ys))
    x_low, x_high = (min(xs) - 0.6, max(xs) + 0.6) if bars else (x_ticks[0], x_ticks[-1])

    def across(x: float) -> float:
        return round(LEFT + (x - x_low) / (x_high - x_low) * (WIDTH - LEFT - RIGHT), 1)

    def down(y: float) -> float:
        return round(TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM), 1)

    parts = [f'<text x="{(LEFT + WIDTH - RIGHT) // 2}" y="{HEIGHT - 5}">{escape(x_label)}</text>']
    parts += [f'<text x="{across(x)}" y="{HEIGHT - BOTTOM + 17}">{x:g}</text>' for x in x_ticks if x_low <= x <= x_high]
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {down(y)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text class="y" x="{LEFT - 7}" y="{down(y) + 4}">{y:.5g}</text>')
    for _, style, points in all_series:
        if bars:
            width = round(0.7 * (across(1) - across(0)), 1)
            strokes = "".join(f"M{across(x)} {down(0)}V{down(y)}" for x, y in points)
            parts.append(f'<path class="bars" style="stroke-width:{width}" d="{strokes}"/>')
            continue
        line = " ".join(f"{across(x)},{down(y)}" for x, y in thinned(points))
        parts.append(f'<polyline class="{style}" points="{line}"/>')
        if len(points) <= 20:
            parts += [f'<circle class="{style}" cx="{across(x)}" cy="{down(y)}" r="3"/>' for x, y in points]
    legend = "".join(f'<span class="{one.style}">{escape(one.label)}</span>' for one in all_series if one.label)
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )
