"""What a tensor folder holds, for `inspect`."""

import contextlib
import io
from pathlib import Path
from statistics import mode
from typing import Any

from ...data import check_songs, doubts_about, song_paths
from ...decoder import FRAMES_PER_SECOND


def describe_tensors(folder: Path) -> dict[str, Any]:
    with contextlib.redirect_stderr(io.StringIO()) as told:
        paths = song_paths(folder)
    songs, problems = check_songs(paths, None)
    usual_width = mode(song.condition_width for song in songs) if songs else None
    for song in songs:
        if song.condition_width != usual_width:
            problems.append(f"{song.name}: its condition is {song.condition_width} wide, the others' {usual_width}")
    warnings = [line.removeprefix("warning: ") for line in told.getvalue().splitlines()] + doubts_about(songs, None)
    warnings += [f"{song.name} has no stored caption" for song in songs if not song.caption]
    return {
        "kind": "tensors",
        "song_count": len(songs),
        "minutes": sum(song.frames for song in songs) / FRAMES_PER_SECOND / 60,
        "condition_width": usual_width,
        "made_by": sorted({song.family or "not recorded" for song in songs}),
        "songs": [
            {
                "name": song.name,
                "seconds": song.frames / FRAMES_PER_SECOND,
                "frames": song.frames,
                "padded_frames": song.masked_frames,
                "condition_rows": song.rows,
                "padded_rows": song.masked_rows,
                "caption": song.caption,
            }
            for song in songs
        ],
        "warnings": warnings,
        "problems": problems,
    }
