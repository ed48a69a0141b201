"""Writes a run's report.html, one page that needs no network."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...checkpoint import REPORT_FILE, AdapterWeights, write_text
from ...decoder import FRAMES_PER_SECOND
from ...settings import InputError, inline, say, warn
from ..arguments import command_parser, user_path
from .banner import verdict_box
from .curves import plots
from .history import History
from .markup import Html, document, element, joined, player, table
from .verdict import advice, verdict

ENDINGS = {
    "training": "While it trains, reload for newer figures.",
    "finished": "The run has ended.",
    "stopped_early": "The run has ended early.",
    "stopped": "The run was stopped; --resume-from latest goes on with it.",
    "failed": "The run has failed; its console says why.",
    None: "The run has not finished. If it is still training, reload for newer figures.",
}
PREVIEWS_SHOWN = 12
# A song goes by its place in run_info.json. A prompt's name has its number, its first words and a digest.
PREVIEW_NAME = re.compile(
    r"(?:base|step_(?P<step>[0-9]+))_(?P<subject>song_(?P<song>[0-9]+)|prompt_(?P<prompt>[0-9]+)_(?P<words>.*)_\w+)"
)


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
        if hinted := last.hinted:
            losses += f" With hints it is {hinted.loss:.4f}, against {hinted.base_loss:.4f}."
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
        players[step][match["subject"]] = player(f"samples/{file.name}", match["subject"])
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
    lines = []
    for name, value in given.items():
        shown = " ".join(value) if isinstance(value, list) else value
        lines.append(element("div", joined([element("span", name, "faint"), shown])))
    return [element("h2", "Settings"), element("div", joined(lines), "settings")]


def progress(history: History) -> str:
    total = history.info["total_steps"]
    outcome = history.outcome
    if not outcome and history.is_finished:
        outcome = "finished" if history.step >= total else "stopped_early"
    base = history.info["base_model"]["name"] or "a given decoder"
    return f"Step {history.step} of {total}: {history.settings.get('adapter_type')} for {base}. {ENDINGS[outcome]}"


def write_report(history: History, adapter: AdapterWeights | None) -> Path:
    """adapter: the one whose size of change is shown."""
    parts = [
        element("h1", history.folder.name),
        element("p", progress(history), "faint"),
        verdict_box(history),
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
