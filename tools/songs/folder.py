"""Which files of a folder are songs, and which of the others belongs to which song."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ...data import AUDIO_SUFFIXES, MANIFEST_FILE, normalize_name
from ...runtime import listing
from ...settings import INFO_FILE
from ..audio import can_decode
from .fields import Notes, folded
from .lists import SongIndex, songs_below
from .song import Song

TENSOR_RECORDS = (MANIFEST_FILE, "remembered.json", "sources.json")  # the tensors may lie among the songs
HIDDEN_FOLDER = re.compile(r"\.\w\S*|__MACOSX")  # a program's, where `.38 Special` is a band's
COMPARISON_PAGE = "compare.html"
COMPARISON_FILE = re.compile(r"compare\.html|base\.wav|step_\d{6}.*\.wav")
TEXT_SUFFIXES = ".txt .json .jsonl .csv .tsv .cue .lrc .elrc .srt .vtt .ttml .lyrics .caption .pdf .part .crdownload"
# Artwork, playlists, rippers' records, caches and tensors.
HARMLESS_SUFFIXES = (
    ".jpg .jpeg .jfif .png .gif .bmp .webp .tif .tiff .heic .avif .ico .m3u .m3u8 .pls .xspf .wpl .fpl .url "
    ".log .nfo .sfv .md5 .sha1 .sha256 .ffp .st5 .accurip .ini .db .asd .reapeaks .pkf .sfk .pt .safetensors"
)
LYRICS_FOLDER = re.compile(
    r"[_ ]*(?:song[ _-])?(?:lyrics?|lrc|words|(?:song|lied)?text[es]?|paroles|letras?|test[oi]|teksty?|sözleri|lirik"
    r"|текст песни|тексты|слова|歌[词詞]|가사)[_ ]*"
)
LYRICS_ENDING = re.compile(r"(?:[._]lyrics)?\.txt$|\.(?:lyrics|e?lrc|srt|vtt|ttml)$")


class FolderFiles(NamedTuple):
    songs: list[Path]
    others: list[Path]


def visible_files(folder: Path) -> list[Path]:
    """Through links too, each folder once, without our own output and the `._song.wav` that macOS leaves on disks."""
    files: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (seen and INFO_FILE in names):
            folders.clear()
            continue
        seen.add(real)
        previews = "samples" if INFO_FILE in names else None
        folders[:] = sorted(name for name in folders if name != previews and not HIDDEN_FOLDER.fullmatch(name))
        if COMPARISON_PAGE in names:
            names = [name for name in names if not COMPARISON_FILE.fullmatch(name)]
        files += [Path(parent, name) for name in sorted(names) if not name.startswith("._")]
    return files


def is_harmless(path: Path) -> bool:
    is_hidden = path.name.startswith(".") and not path.name.startswith("..")  # a title may start with dots
    return is_hidden or path.suffix.lower() in HARMLESS_SUFFIXES.split() or path.name in TENSOR_RECORDS


def is_audio(path: Path) -> bool:
    """A file with a usual suffix is a song even if it is broken, so that it is named."""
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return True
    return not is_harmless(path) and path.suffix.lower() not in TEXT_SUFFIXES.split() and can_decode(path)


def files_in(folder: Path) -> FolderFiles:
    files = FolderFiles([], [])
    for path in visible_files(folder):
        (files.songs if is_audio(path) else files.others).append(path)
    return files


def note_unread(files: list[Path], folder: Path, notes: Notes) -> None:
    if names := [path.relative_to(folder).as_posix() for path in files if not is_harmless(path)]:
        notes.general.append(
            f"nothing reads {listing(names, 20)}. Beside song.wav go song.caption.txt, song.lyrics.txt, song.lrc, "
            "song.txt or song.json; a dataset file needs --dataset-json; audio that cannot be decoded needs converting"
        )


def is_lyrics_folder(folder: Path) -> bool:
    """The whole name has to say so, since `lyrics old` or `lyrics_en` may hold other words than are sung."""
    return LYRICS_FOLDER.fullmatch(folded(folder.name)) is not None


def other_albums_beside(folder: Path) -> list[Song]:
    """Return the audio files around the named folder, to which a lyrics folder beside it may belong just as well."""
    paths = [*folder.parent.glob("*"), *folder.parent.glob("*/*")]
    return [Song(path, "") for path in paths if path.suffix.lower() in AUDIO_SUFFIXES and path.parent != folder]


def in_lyrics_folders(folder: Path, files: list[Path], songs: list[Song], notes: Notes) -> dict[Song, list[Path]]:
    """Return each song's files in a folder such as `album/lyrics`, which may also lie beside the named folder.

    A file belongs to the one song whose path ends as its own does within that folder.
    """
    siblings = [path for path in sorted(folder.parent.glob("*")) if is_lyrics_folder(path) and path != folder]
    files = files + [path for sibling in siblings for path in visible_files(sibling)]
    below = songs_below(songs + (other_albums_beside(folder) if siblings else []))
    indexes: dict[Path, SongIndex] = {}
    found = defaultdict(list)
    for path in files:
        stem, has_ending = LYRICS_ENDING.subn("", folded(path.name))
        home = next(filter(is_lyrics_folder, path.parents), None) if has_ending else None
        if not home or home in below or home.parent not in below:  # a folder that holds audio is an album
            continue
        if home not in indexes:
            indexes[home] = SongIndex(below[home.parent], home.parent)
        named = indexes[home].ending_in((*map(folded, path.parent.relative_to(home).parts), stem))
        # Copies in other formats are one song, unless they have only a track's number in common.
        are_copies = len({song.path.suffix for song in named}) == len(named) and not stem.isdigit()
        if len(named) == 1 or are_copies:
            for song in named:
                found[song].append(path)
        elif any(song.name for song in named):
            name = normalize_name(path.relative_to(home.parent).as_posix())
            notes.add(name, "songs in several folders have its name, so it is not used; put it beside its own song")
    return found
