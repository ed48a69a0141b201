"""The report's plots."""

from itertools import accumulate
from statistics import fmean

from ..history import History, Score, losses_by
from .markup import Html, element, joined
from .plots import Mark, Point, Series, plot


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


def gains_with_noise(scores: dict[int, Score], label: str, style: str) -> list[Series]:
    def line(noises: int) -> list[Point]:
        return [(step, 100 * (score.gain + noises * score.noise)) for step, score in scores.items()]

    return [Series("", f"band {style}", line(1) + line(-1)[::-1]), Series(label, style, line(0))]


def gain_plots(history: History) -> list[Html]:
    """A real gain is too small to see in the loss itself."""
    validations = history.validations
    if not validations:
        return []
    plain = {step: one.plain for step, one in validations.items()}
    hinted = {step: one.hinted for step, one in validations.items() if one.hinted}
    series = gains_with_noise(plain, "without hints" if hinted else "with its noise", "main")
    series += gains_with_noise(hinted, "with hints", "other")
    save = history.recommended
    shown = validations[save.step if save and save.step in validations else max(validations)]
    title = "Held-out gain, %" if shown.is_held_out else "Gain on learned songs, %"
    by_time = Series(f"step {shown.step}", "main", [(t, 100 * score.gain) for t, score in shown.by_time.items()])
    return [
        plot(title, "step", series, shows_gains=True, mark=Mark(save.step, f"{save.name}/") if save else None),
        plot("Gain by timestep, %", "timestep (1 is pure noise)", [by_time], shows_gains=True),
    ]


def plots(history: History, change_by_layer: dict[int, float]) -> Html:
    losses: list[Point] = [(step, fmean(own)) for step, own in losses_by(history.draws, lambda one: one.step).items()]
    by_step = {
        "Training loss, evened out": smoothed(losses),
        "Preservation loss": smoothed(curve(history.steps, "preserve_loss")),
        "Learning rate": curve(history.steps, "lr"),
        "Gradient norm, before clipping": curve(history.steps, "grad_norm"),
    }
    figures = [
        *gain_plots(history),
        *(plot(title, "step", [Series("", "main", points)]) for title, points in by_step.items()),
        plot("Size of change (RMS a weight)", "layer", [Series("", "bars", list(change_by_layer.items()))]),
    ]
    return element("div", joined(figures), "plots")
