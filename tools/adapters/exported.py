"""What a run's export/ holds, as .exported.json records it."""

import contextlib
from pathlib import Path, PurePosixPath

from ...run_folder import EXPORT_FOLDER, EXPORTED_FILE, read_save_metadata, saved_step
from ...runtime import InputError, read_json
from ..history import History

RECOMMENDED_KEY = "recommended"  # its value is the name of the run's own export. Every other key is a file's path


def read_export_record(run: Path) -> dict[str, str]:
    record = {}
    with contextlib.suppress(InputError):
        record = {key: str(value) for key, value in read_json(run / EXPORTED_FILE).items()}
    # Release 0.2 exported only the recommended save, and did not record its name.
    single_files = [PurePosixPath(key) for key in record if key.count("/") == 1]
    return {RECOMMENDED_KEY: single_files[0].stem if single_files else ""} | record


def recommended_export(run: Path) -> Path | None:
    """Return the folder to which the run last exported its recommended save, if that and its single file are there."""
    name = read_export_record(run)[RECOMMENDED_KEY]
    folder = run / EXPORT_FOLDER / name
    return folder if name and saved_step(folder) and single_file(folder).is_file() else None


def single_file(folder: Path) -> Path:
    """Return the file for ComfyUI that lies beside an export's folder."""
    return folder.with_name(f"{folder.name}.safetensors")


def is_export_current(history: History) -> bool:
    """Return whether export/ holds the save that is recommended now."""
    export = recommended_export(history.folder)
    if not (export and history.recommended):
        return False
    places = [history.folder / history.recommended.name, export, single_file(export)]
    saved, *exported = map(read_save_metadata, places)
    return all(one.get(key) == saved.get(key) for one in exported for key in ("step", "validation", "settings"))
