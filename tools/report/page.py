"""Writes a run's report.html, one page that needs no network."""

import math
import re
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint import AdapterWeights
from ...console import InputError, inline, say, warn
from ...decoder import FRAMES_PER_SECOND
from ...files import write_text
from ...run_folder import REPORT_FILE
from ..adapters.facts import change_by_layer
from ..arguments import command_parser, user_path
from .history import Draw, History, by_time, mean_loss
from .markup import Html, document, element, joined, player, table
from .plots import Point, Series, plot
from .verdict import advice, noise_of, verdict

PREVIEWS_SHOWN = 12
# A song goes by its place in run_info.json. A prompt's name has its number, its first words and a digest.
PREVIEW_NAME = re.compile(
    r"(?:base|step_(?P<step>[0-9]+))_(?P<subject>song_(?P<song>[0-9]+)|prompt_(?P<prompt>[0-9]+)_(?P<words>.*)_\w+)"
)


# Plots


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
    losses = curve(history.steps, "loss")
    series = [
        Series("raw", "raw", losses),
        Series("smoothed", "main", smoothed(losses)),
        Series("preservation", "other", smoothed(curve(history.steps, "preserve_loss"))),
    ]
    return plot("Training loss", "step", series)


def gain_plot(history: History) -> Html:
    """A real gain is too small to see in the loss itself."""
    validations = history.validations
    upper: list[Point] = [(one.step, 100 * (one.gain + noise_of(one))) for one in validations]
    lower: list[Point] = [(one.step, 100 * (one.gain - noise_of(one))) for one in validations]
    series = [
        Series("noise", "band", upper + lower[::-1]),
        Series("base", "other", [(0, 0.0), (history.step, 0.0)] if validations else []),
        Series("adapter", "main", [(one.step, 100 * one.gain) for one in validations]),
    ]
    empty = "No validation yet." if history.settings.get("val_split") else "Add --val-split 0.1 to see this."
    return plot("Held-out gain, %", "step", series, empty)


def timestep_plot(history: History) -> Html:
    x_label = "timestep (1 is pure noise)"
    if history.validations:
        gains = [(t, 100 * score.gain) for t, score in history.validations[-1].by_time.items()]
        base = [(t, 0.0) for t, _ in gains]
        return plot("Gain by timestep, %", x_label, [Series("base", "other", base), Series("now", "main", gains)])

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
    return element("div", joined(figures), "plots")


# Tables


def title_of(song: dict[str, Any]) -> str:
    """Older runs recorded only the name of the tensor file."""
    return str(song.get("title") or song["name"])


def song_row(song: dict[str, Any], figure: str) -> list[str]:
    return [title_of(song), figure, f"{song['frames'] / FRAMES_PER_SECOND:.0f} s", song["caption"]]


def trained_songs(history: History) -> list[Html]:
    losses = dict(history.songs_by_loss())
    songs = [song for song in history.info["songs"] if not song["held_out"]]
    songs.sort(key=lambda song: -losses.get(song["name"], -math.inf))
    rows = [song_row(song, f"{losses[song['name']]:.4f}" if song["name"] in losses else "") for song in songs]
    hint = (
        "Recent loss, evened out for the timesteps that each song drew. "
        "A song far above the rest may be off in style, or have the wrong caption."
    )
    return [
        element("h2", "Songs, hardest first"),
        element("p", hint, "faint"),
        table(["Song", "Loss", "Length", "Caption"], rows),
    ]


def held_out_songs(history: History) -> list[Html]:
    scores = history.validations[-1].by_song if history.validations else {}
    songs = [song for song in history.info["songs"] if song["held_out"]]
    if not songs:
        return []
    rows = [song_row(song, f"{scores[song['name']].gain:+.2%}" if song["name"] in scores else "") for song in songs]
    parts = [element("h2", "Held-out songs")]
    if history.validations:
        last = history.validations[-1]
        losses = f"At step {last.step} their loss is {last.loss:.4f}, against the base model's {last.base_loss:.4f}."
        parts.append(element("p", losses, "faint"))
    return [*parts, table(["Song", "Gain", "Length", "Caption"], rows)]


def previews(history: History) -> list[Html]:
    """The base model's row, and then the newest first."""
    songs = history.info["songs"]
    headings = {}
    players: dict[int, dict[str, Html]] = defaultdict(dict)
    for file in sorted(history.folder.glob("samples/*.wav")):
        match = PREVIEW_NAME.fullmatch(file.stem)
        if not match:
            continue
        step = int(match["step"] or 0)
        if step > history.step or int(match["song"] or 0) >= len(songs):
            continue
        if match["song"]:
            headings[match["subject"]] = title_of(songs[int(match["song"])])
        else:
            headings[match["subject"]] = f"{match['prompt']}. {match['words'].replace('-', ' ')}"
        players[step][match["subject"]] = player(f"samples/{file.name}")
    if not players:
        return []

    def table_of(steps: list[int]) -> Html:
        rows = []
        for step in steps:
            cells = [players[step].get(subject, "") for subject in headings]
            rows.append([f"step {step}" if step else "base model", *cells])
        return table(["", *headings.values()], rows)

    steps = sorted(players, key=lambda step: (step > 0, -step))
    parts = [element("h2", "Previews"), table_of(steps[:PREVIEWS_SHOWN])]
    if older := steps[PREVIEWS_SHOWN:]:
        parts.append(element("details", joined([element("summary", "Earlier previews"), table_of(older)])))
    return parts


def settings(history: History) -> list[Html]:
    given = {name: value for name, value in history.settings.items() if value is not None}
    rows = [[name, " ".join(value) if isinstance(value, list) else value] for name, value in given.items()]
    return [element("h2", "Settings"), table(["Setting", "Value"], rows)]


def write_report(history: History, adapter: AdapterWeights | None) -> Path:
    """adapter: the one whose size of change is shown."""
    base = history.info["base_model"]["name"] or "a given decoder"
    progress = (
        f"Step {history.step} of {history.info['total_steps']}: {history.settings.get('adapter_type')} for {base}. "
        "While it trains, reload for newer figures."
    )
    parts = [
        element("h1", history.folder.name),
        element("p", progress, "faint"),
        element("p", f"{verdict(history)}\n{advice(history)}", "verdict"),
        plots(history, adapter),
        *previews(history),
        *held_out_songs(history),
        *trained_songs(history),
        *settings(history),
    ]
    write_text(history.folder / REPORT_FILE, document(f"{history.folder.name}: training report", parts))
    return history.folder / REPORT_FILE


def main(arguments: list[str]) -> int:
    parser = command_parser("report", __doc__)
    parser.add_argument("run_dir", type=user_path, help="a run's --output-dir")
    history = History.read(parser.parse_args(arguments).run_dir)
    adapter = None
    try:
        adapter = history.read_newest_adapter()
    except InputError as error:
        warn(f"the size of change is left out: {error}")
    path = write_report(history, adapter)
    say(f"{verdict(history)}\n{advice(history)}\nWrote {inline(path)}")
    return 0
