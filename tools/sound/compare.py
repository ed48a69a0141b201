"""Plays one prompt and seed through the base model and a run's saves, or several strengths, on one page."""

import argparse
from pathlib import Path
from typing import NamedTuple

from ...checkpoint import write_text
from ...run_folder import checkpoints_in, is_temporary, saved_step, step_of
from ...runtime import InputError, inline, listing, say, short_path, user_path, warn
from ..adapters.choice import ChosenAdapter
from ..adapters.reading import read_adapter
from ..arguments import command_line, command_parser, number
from ..encoders.parts import require_audio_extra
from ..history import History, Save
from ..report.markup import command, document, element, player, table
from ..report.page import answer_box
from .takes import Request, Take, add_sampling_flags, request_of, write_takes

PAGE_FILE = "compare.html"
USUAL_SAVES = 5


class Row(NamedTuple):
    save: Save
    strength: float
    take: Take


def saves_in(run: Path) -> list[Save]:
    """One for each saved step, oldest first. A checkpoint that the next one replaces counts only if it is alone."""
    checkpoints = checkpoints_in(run)
    lasting = [path for path in checkpoints if not is_temporary(path)] or checkpoints[-1:]
    # A checkpoint's average is what was validated.
    names = {step_of(one): f"checkpoints/{one.name}{'/ema' if (one / 'ema').is_dir() else ''}" for one in lasting}
    names |= {saved_step(run / name): name for name in ("best", "final")}
    return sorted(Save(step, name) for step, name in names.items() if step and saved_step(run / name))


def spread_of_saves(history: History, count: int) -> list[Save]:
    """Return the recommended save and the newest, and then each time the one furthest from those and from the start."""
    saves = saves_in(history.folder)
    if not saves:
        raise InputError(f"{inline(history.folder)} holds no saved adapter; wait for the run's first save")
    chosen = list(dict.fromkeys([history.recommended or saves[-1], saves[-1]]))[:count]

    def distance(save: Save) -> int:
        return min(abs(save.step - step) for step in [0, *(other.step for other in chosen)])

    while len(chosen) < min(count, len(saves)):
        chosen.append(max(saves, key=distance))
    return sorted(chosen)


def rows_for(run: Path, saves: list[Save], strengths: list[float], folder: Path) -> list[Row]:
    rows = []
    for save in saves:
        weights = read_adapter(run / save.name)
        for strength in strengths:
            ending = "" if strength == 1 else f"_strength_{strength}"
            adapter = ChosenAdapter(run / save.name, strength, weights)
            rows.append(Row(save, strength, Take(folder / f"step_{save.step:06d}{ending}.wav", [adapter])))
    return rows


def gain_of(history: History, row: Row, request: Request) -> str:
    """Return the save's own gain, if it was measured at this strength. For a cover that is the one with hints."""
    validation = history.validation_of(row.save.name) if row.strength == 1 else None
    if not validation:
        return ""
    score = validation.hinted if request.original and validation.hinted else validation.plain
    remarks = [f"{score.gain:+.2%}"]
    if not validation.is_held_out:
        remarks.append("on learned songs")
    if score is validation.hinted:
        remarks.append("with hints")
    return " ".join(remarks)


def export_line(history: History, row: Row, options: argparse.Namespace) -> str:
    words = ["convert", short_path(history.folder / row.save.name)]
    if row.strength != 1:
        words += ["--strength", f"{row.strength:g}"]
    if row.take.adapters[0].weights.is_decomposed:  # it needs the model that was heard
        words += ["--model", options.model] if options.model else []
        words += ["--checkpoint-dir", options.checkpoint_dir] if options.checkpoint_dir else []
    return command_line(words)


def strength_warnings(rows: list[Row]) -> list[str]:
    if not any(row.strength != 1 and row.take.adapters[0].weights.is_decomposed for row in rows):
        return []
    return [
        "This adapter has weight decomposition, as a DoRA does, and the official app's slider plays it wrongly at any "
        "other strength than 1. A row's line builds its strength in, so leave the slider at 1."
    ]


def page_of(history: History, request: Request, base: Take, rows: list[Row], options: argparse.Namespace) -> str:
    prompt, original = request
    cells: list[list[object]] = [["base model", "", player(base.path.name, "base model"), "", ""]]
    for row in rows:
        name = f"{row.save}, recommended" if row.save == history.recommended else str(row.save)
        sound = player(row.take.path.name, f"{name}, at strength {row.strength:g}")
        line = command(export_line(history, row, options))
        cells.append([name, f"{row.strength:g}", sound, gain_of(history, row, request), line])
    about = f"Seed {prompt.seed}, {prompt.seconds} s. Start another player, and it goes on from the same moment."
    if original:
        about = f"Covers of {original.path.name}, at a cover strength of {original.strength:g}. {about}"
    run_name = history.folder.resolve().name
    parts = [
        element("h1", run_name),
        element("p", prompt.text.caption, "lead"),
        element("p", about, "faint"),
        *(element("p", text, "verdict mixed") for text in strength_warnings(rows)),
        table(["Save", "Strength", "Sound", "Gain", "To export it"], cells),
        element("p", "A gain is shown only where exactly that save was measured, at that strength.", "faint"),
        answer_box(history),
        element("h2", "Lyrics"),
        element("p", prompt.text.lyrics, "lines"),
    ]
    return document(f"{run_name}: comparison", parts)


def main(arguments: list[str]) -> int:
    parser = command_parser("compare", __doc__)
    add = parser.add_argument
    add("run_dir", type=user_path, help="a run's --output-dir")
    add("--output-dir", type=user_path, required=True, help=f"for {PAGE_FILE} and its audio")
    add("--strength", type=number(float), nargs="+", default=[1.0], help="each save is played at each (default: 1)")
    add("--saves", type=number(int, least=1), help=f"how many (default: {USUAL_SAVES}, or 1 with several strengths)")
    add_sampling_flags(parser)
    options = parser.parse_args(arguments)
    folder = options.output_dir
    if folder.is_file():
        raise InputError(f"--output-dir {inline(folder)} is a file; name a folder")
    base = Take(folder / "base.wav", [])
    if base.path.exists() and not (folder / PAGE_FILE).exists():
        raise InputError(
            f"{inline(base.path)} is no part of a comparison, and would be replaced; choose another folder"
        )
    require_audio_extra("compare")
    request = request_of(options)
    history = History.read(options.run_dir)
    strengths = list(dict.fromkeys(options.strength))
    count = options.saves or (USUAL_SAVES if len(strengths) == 1 else 1)

    saves = spread_of_saves(history, count)
    rows = rows_for(history.folder, saves, strengths, folder)
    page = page_of(history, request, base, rows, options)
    write_takes([base, *(row.take for row in rows)], request, options)
    write_text(folder / PAGE_FILE, page)
    for text in strength_warnings(rows):
        warn(text)
    say(f"Played {listing(map(str, saves))}.")
    say(f"Open {inline(short_path(folder / PAGE_FILE))} in a browser. Each row has the line that exports it.")
    return 0
