"""Names every file among the songs that nothing reads, but for those that any album has."""

from collections import defaultdict
from pathlib import Path

from ...data import MANIFEST_FILE
from ...settings import listing, warn

ARTWORK = ".jpg .jpeg .jfif .png .gif .bmp .webp .tif .tiff .heic .avif .ico"
PLAYLISTS = ".m3u .m3u8 .pls .xspf .wpl .fpl .url"
RIPPERS_RECORDS = ".log .nfo .sfv .md5 .sha1 .sha256 .ffp .st5 .accurip"
CACHES = ".ini .db .asd .reapeaks .pkf .sfk"
TENSORS = ".pt .safetensors"
HARMLESS = " ".join([ARTWORK, PLAYLISTS, RIPPERS_RECORDS, CACHES, TENSORS]).split()
OTHER_AUDIO = ".oga .wma .ape .wv .mpc .tta .tak .dsf .dff .caf .aifc .w64 .au .ac3 .dts .amr .mp2 .m4b .m4p .mka .weba"
VIDEO = ".mp4 .m4v .mov .mkv .webm .avi"
REMEDY_FOR = {
    **dict.fromkeys(f"{OTHER_AUDIO} {VIDEO}".split(), "If that is a song, convert it to flac or wav"),
    ".cue": "To cut a recording into the tracks of its cue sheet, give `prepare` --split",
}
USUAL_REMEDY = (
    "Beside song.wav go song.caption.txt, song.lyrics.txt, song.lrc, song.txt or song.json; "
    "a dataset file needs --dataset-json"
)
MOST_NAMES = 20


def name_unread(files: list[Path], folder: Path) -> None:
    names_by_remedy = defaultdict(list)
    for path in files:
        suffix = path.suffix.lower()
        is_hidden = path.name.startswith(".") and not path.name.startswith("..")  # a title may start with dots
        if suffix not in HARMLESS and not is_hidden and path.name != MANIFEST_FILE:
            names_by_remedy[REMEDY_FOR.get(suffix, USUAL_REMEDY)].append(path.relative_to(folder).as_posix())
    for remedy, names in names_by_remedy.items():
        warn(f"nothing reads {listing(names, MOST_NAMES)}. {remedy}")
