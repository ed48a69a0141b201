"""The report's plots. Each shows the figures that the verdict judges, and not others."""

import math
from collections import defaultdict
from itertools import accumulate
from statistics import fmean

from ...checkpoint import AdapterWeights
from ..adapters.facts import change_by_layer
from .history import Draw, History, Validation, by_time, evened_out, mean_loss
from .markup import Html, element, joined
from .plots import Mark, Point, Series, plot
from .verdict import noise_of, save_to_load, training_trend


def curve(lines: list[dict], key: str) -> list[Point]:
    return [(line["step"], line[key]) for line in lines if key in line]


def smoothed(points: list[Point]) -> list[Point]:
    """A centred mean over a twentieth of the run, which does not lag."""
    sums = [0.0, *accumulate(y for _, y in points)]
    reach = max(2, len(points) // 40)
    means = []
    for place, (x, _) in enumerate(points):
        start = max(0, place - reach)
        end = min(len(points), place + reach + 1)
        means.append((x, (sums[end] - sums[start]) / (end - start)))
    return means


def training_loss_plot(history: History) -> Html:
    """In the raw loss, the luck of the times and songs hides a real fall."""
    draws = history.draws()
    by_step = defaultdict(list)
    for draw in evened_out(draws):
        by_step[draw.step].append(draw)
    series = [Series("", "main", smoothed([(step, mean_loss(own)) for step, own in by_step.items()]))]
    if trend := training_trend(draws):
        quarter = len(draws) // 4
        first: list[Point] = [(draw.step, trend.before) for draw in (draws[0], draws[quarter - 1])]
        last: list[Point] = [(draw.step, trend.after) for draw in (draws[-quarter], draws[-1])]
        series += [Series("quarter's mean", "level", first), Series("", "level", last)]
    return plot("Training loss, evened out", "step", series)


def gains_with_noise(validations: list[Validation], label: str, style: str) -> list[Series]:
    upper: list[Point] = [(one.step, 100 * (one.gain + noise_of(one))) for one in validations]
    lower: list[Point] = [(one.step, 100 * (one.gain - noise_of(one))) for one in validations]
    gains: list[Point] = [(one.step, 100 * one.gain) for one in validations]
    band = "band thin" if len(validations) == 1 else "band"  # one validation's has no width of its own
    return [Series("", f"{band} {style}", upper + lower[::-1]), Series(label, style, gains)]


def gain_plot(history: History) -> Html:
    """A real gain is too small to see in the loss itself."""
    hinted = [validation.hinted for validation in history.validations if validation.hinted]
    series = gains_with_noise(history.validations, "without hints" if hinted else "with its noise", "main")
    series += gains_with_noise(hinted, "with hints", "other")
    save = save_to_load(history)
    mark = Mark(save.step, history.name_of(save).removeprefix("checkpoints/")) if save else None
    title = "Held-out gain, %" if history.split_is_trusted else "Held-out gain, % (not to be trusted)"
    empty = "No validation yet." if history.holds_songs_out else "This needs held-out songs: --val-split 0.1."
    return plot(title, "step", series, empty, shows_gains=True, mark=mark)


def timestep_plot(history: History) -> Html:
    x_label = "timestep (1 is pure noise)"
    if history.validations:
        last = history.validations[-1]
        gains = [(t, 100 * score.gain) for t, score in last.by_time.items()]
        label = f"step {last.step}, without hints" if last.hinted else f"step {last.step}"
        return plot("Gain by timestep, %", x_label, [Series(label, "main", gains)], shows_gains=True)

    def means(draws: list[Draw]) -> list[Point]:
        return [(fmean(draw.t for draw in own), mean_loss(own)) for own in by_time(draws).values()]

    draws = history.draws()
    quarter = math.ceil(len(draws) / 4)
    series = [Series("first quarter", "other", means(draws[:quarter])), Series("last", "main", means(draws[-quarter:]))]
    return plot("Loss by timestep", x_label, series)


def plots(history: History, adapter: AdapterWeights | None) -> Html:
    changes: list[Point] = list(change_by_layer(adapter).items()) if adapter else []
    saved_at = f"step {adapter.about.get('step', '?')}" if adapter else ""
    figures = [
        gain_plot(history),
        training_loss_plot(history),
        timestep_plot(history),
        plot("Learning rate", "step", [Series("", "main", curve(history.steps, "lr"))]),
        plot("Gradient norm, before clipping", "step", [Series("", "main", curve(history.steps, "grad_norm"))]),
        plot("Size of change (RMS a weight)", "layer", [Series(saved_at, "bars", changes)], "No saved adapter yet."),
    ]
    if preservation := curve(history.steps, "preserve_loss"):
        figures.append(plot("Preservation loss", "step", [Series("", "main", smoothed(preservation))]))
    return element("div", joined(figures), "plots")
