"""Writes a run's report.html, one page that needs no network."""

import re
from collections.abc import Iterable
from html import escape
from itertools import accumulate
from pathlib import Path

from ...checkpoint import AdapterWeights, read_adapter
from ...console import InputError, say, warn
from ...decoder import FRAMES_PER_SECOND
from ...files import write_text
from ...run_folder import REPORT_FILE
from ..adapters.facts import change_by_layer
from ..arguments import command_parser, user_path
from .history import History, by_time
from .plots import Point, Series, plot

PREVIEWS_SHOWN = 12
STYLE = """
:root { color-scheme: light dark; --ink: #1d2329; --faint: #66707a; --line: #dde1e6; --paper: #fff; --main: #1565c0;
        --other: #c25e00; --raw: #a9c7ea }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ec; --faint: #9aa4ae; --line: #333a42; --paper: #15191d;
        --main: #6db3ff; --other: #ffab5e; --raw: #33506f } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1240px;
       margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px } h2 { margin: 28px 0 6px; font-size: 18px } .faint { color: var(--faint) }
.verdict { font-size: 18px; border-left: 4px solid var(--main); padding: 4px 14px }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); gap: 18px 26px }
figure { margin: 0 } figcaption { font-weight: 600 }
figcaption span { font-weight: 400; font-size: 13px; margin-left: 10px; white-space: nowrap; color: var(--faint) }
figcaption span::before { content: ""; display: inline-block; width: 12px; margin: 0 4px 4px 0;
       border-top: 3px solid var(--colour) }
.main, .bars { --colour: var(--main) } .other { --colour: var(--other) } .raw { --colour: var(--raw) }
polyline, .bars { fill: none; stroke: var(--colour); stroke-width: 2.2 } polyline.raw { stroke-width: 1 }
circle { fill: var(--colour) } .grid { stroke: var(--line) }
text { fill: var(--faint); font-size: 14px; text-anchor: middle } text.y { text-anchor: end }
table { border-collapse: collapse } th, td { text-align: left; padding: 4px 22px 4px 0;
       border-bottom: 1px solid var(--line) } audio { display: block; height: 34px; max-width: 100% }
"""


def curve(lines: list[dict], key: str) -> list[Point]:
    return [(line["step"], line[key]) for line in lines if key in line]


def smoothed(points: list[Point]) -> list[Point]:
    """A centred mean over a twentieth of the run, which does not lag."""
    sums, reach = [0.0, *accumulate(y for _, y in points)], max(2, len(points) // 40)
    spans = ((max(0, i - reach), min(len(points), i + reach + 1)) for i in range(len(points)))
    return [(x, (sums[end] - sums[start]) / (end - start)) for (x, _), (start, end) in zip(points, spans, strict=True)]


def loss_by_time(history: History) -> str:
    if history.validations:
        rows = history.validations[-1].get("by_time", [])
        ours, other = ([(row[0], row[column]) for row in rows] for column in (1, 2))
        title, series = "Held-out loss by timestep", [Series("adapter", "main", ours), Series("base", "other", other)]
    else:
        ours, other = (list(by_time(history.draws(*part)).values()) for part in ((0.75, 1), (0, 0.25)))
        title, series = "Loss by timestep", [Series("last quarter", "main", ours), Series("first", "other", other)]
    return plot(title, "timestep (1 is pure noise)", series)


def plots(history: History, adapter: AdapterWeights | None) -> list[str]:
    losses, held_out = curve(history.steps, "loss"), history.validations
    training = [Series("raw", "raw", losses), Series("smoothed", "main", smoothed(losses))]
    training.append(Series("preservation", "other", smoothed(curve(history.steps, "preserve_loss"))))
    validation = [
        Series("adapter", "main", curve(held_out, "val_loss")),
        Series("base", "other", curve(held_out, "base_val_loss")),
    ]
    no_validation = "No validation yet." if history.settings.get("val_split") else "Add --val-split 0.1 to see this."
    changes: list[Point] = list(change_by_layer(adapter).items()) if adapter else []
    return [
        plot("Training loss", "step", training),
        plot("Held-out loss", "step", validation, no_validation),
        loss_by_time(history),
        plot("Learning rate", "step", [Series("", "main", curve(history.steps, "lr"))]),
        plot("Gradient norm, before clipping", "step", [Series("", "main", curve(history.steps, "grad_norm"))]),
        plot("Size of change (RMS a weight)", "layer", [Series("", "bars", changes)], "No saved adapter yet."),
    ]


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["".join(f"<th>{escape(heading)}</th>" for heading in headings)]
    lines += ["".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def song_table(history: History) -> str:
    losses = dict(history.songs_by_loss())
    rows = []
    for song in sorted(history.info["songs"], key=lambda song: -losses.get(song["name"], -1e30)):
        loss = f"{losses[song['name']]:.4f}" if song["name"] in losses else "held out" if song["held_out"] else ""
        rows.append([song["name"], loss, f"{song['frames'] / FRAMES_PER_SECOND:.0f} s", song["caption"]])
    return table(["Song", "Loss", "Length", "Caption"], rows)


def previews(history: History) -> str:
    """Newest first. A preview's name ends with its song's place in run_info.json."""
    players: dict[int, dict[int, str]] = {}
    for file in sorted(history.folder.glob("samples/*.wav")):
        match = re.fullmatch(r"(?:base|step_(\d+))_song_(\d+)\.wav", file.name, re.ASCII)
        if match and int(match[1] or 0) <= history.step and int(match[2]) < len(history.info["songs"]):
            player = f'<audio controls preload="none" src="samples/{file.name}"></audio>'
            players.setdefault(int(match[1] or 0), {})[int(match[2])] = player
    if not players:
        return ""
    songs = sorted({song for row in players.values() for song in row})
    rows = ["<th></th>" + "".join(f"<th>{escape(str(history.info['songs'][song]['name']))}</th>" for song in songs)]
    for step in sorted(players, key=lambda step: (step > 0, -step)):
        cells = [f"step {step}" if step else "base model", *(players[step].get(song, "") for song in songs)]
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    recent, older = (
        "".join(f"<tr>{row}</tr>" for row in part) for part in (rows[:PREVIEWS_SHOWN], rows[PREVIEWS_SHOWN:])
    )
    folded = older and f"<details><summary>Earlier previews</summary><table>{older}</table></details>"
    return f"<h2>Previews</h2><table>{recent}</table>{folded}"


def write_report(history: History, adapter: AdapterWeights | None) -> Path:
    name, info = escape(history.folder.name), history.info
    base = info["base_model"]["name"] or "a given decoder"
    progress = f"Step {history.step} of {info['total_steps']}: {history.settings.get('adapter_type')} for {base}."
    settings = [(key, " ".join(one) if isinstance(one, list) else one) for key, one in history.settings.items()]
    page = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<title>{name}: training report</title><link rel="icon" href="data:,"><style>{STYLE}</style>',
        f'<h1>{name}</h1><p class="faint">{escape(progress)} While it trains, reload for newer figures.</p>',
        f'<p class="verdict">{escape(history.verdict())}</p>',
        '<div class="plots">',
        *plots(history, adapter),
        "</div>",
        previews(history),
        '<h2>Songs, hardest first</h2><p class="faint">Recent loss, evened out for the timesteps that each song drew. '
        "A song far above the rest may be off in style, or have the wrong caption.</p>",
        song_table(history),
        "<h2>Settings</h2>",
        table(["Setting", "Value"], [pair for pair in settings if pair[1] is not None]),
        "</html>\n",
    ]
    write_text(history.folder / REPORT_FILE, "\n".join(page))
    return history.folder / REPORT_FILE


def main(arguments: list[str]) -> int:
    parser = command_parser("report", __doc__)
    parser.add_argument("run_dir", type=user_path, help="a run's --output-dir")
    history, adapter = History.read(parser.parse_args(arguments).run_dir), None
    try:
        adapter = read_adapter(newest) if (newest := history.newest_adapter()) else None
    except InputError as error:
        warn(f"the size of change is left out: {error}")
    say(f"{history.verdict()}\nWrote {write_report(history, adapter)}")
    return 0
