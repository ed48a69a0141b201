"""Lyrics that lie in a folder of their own, as `lyrics/song.txt` does beside `mp3/song.wav` or `song.wav`."""

import re
from collections import defaultdict
from pathlib import Path

from .lists import SongIndex, songs_below
from .record import Entry, folded
from .unsung import WORD_FOR_LYRICS

LYRICS_SUFFIX = re.compile(r"(?:[._]lyrics)?\.txt$|\.(?:lyrics|e?lrc|srt|vtt)$")
OTHER_FOLDER_NAMES = ("text", "texts", "texte", "teksty", "words", "тексты", "слова")


def is_lyrics_folder(folder: Path) -> bool:
    """The whole name has to say so, since `lyrics old` or `lyrics_en` may hold other words than are sung."""
    name = re.sub(r"^song[ _-]", "", folded(folder.name).strip("_ "))
    return bool(WORD_FOR_LYRICS.fullmatch(name)) or name in OTHER_FOLDER_NAMES


def lyrics_by_song(files: list[Path], entries: list[Entry]) -> dict[Path, list[Path]]:
    """A file belongs to the one song, beside its folder or below, whose path ends as its own does within that folder.

    Typed lyrics come last, so that they win.
    """
    below = songs_below(entries)
    indexes: dict[Path, SongIndex] = {}
    found = defaultdict(list)
    for path in sorted(files, key=lambda path: path.suffix.lower() in (".txt", ".lyrics")):
        stem, has_suffix = LYRICS_SUFFIX.subn("", folded(path.name))
        folder = next(filter(is_lyrics_folder, path.parents), None) if has_suffix else None
        # A folder that holds audio is an album, whatever it is called.
        if not folder or folder in below or folder.parent not in below:
            continue
        scope = folder.parent
        if scope not in indexes:
            indexes[scope] = SongIndex(below[scope], scope)
        songs = indexes[scope].ending_in((*map(folded, path.parent.relative_to(folder).parts), stem))
        if len(songs) == 1:
            found[songs[0].path].append(path)
    return dict(found)
