"""Rewrites anyone's LoRA or LoKr in the form that every loader reads alike."""

import re

from ...checkpoint import ADAPTER_FILES, loader_warnings, read_adapter, rebuildable, write_adapter
from ...console import InputError, listing, say, warn
from ...files import whole
from ..arguments import command_parser, user_path
from .facts import published_shapes


def main(arguments: list[str]) -> int:
    parser = command_parser("convert", __doc__)
    parser.add_argument("adapter", type=user_path, help="a .safetensors file, or the folder that holds one")
    parser.add_argument("out_dir", type=user_path, help="the folder to write")
    options = parser.parse_args(arguments)
    folder = options.out_dir.resolve()
    if folder.is_file() or any((folder / name).exists() for name in ADAPTER_FILES):
        raise InputError(f"{folder} is a file or already holds an adapter; choose a new folder")
    adapter = read_adapter(options.adapter)
    known = published_shapes()["2B"]
    if foreign := [name for name in adapter.modules if re.sub(r"^layers\.\d+", "layers.0", name) not in known]:
        raise InputError(
            f"{options.adapter} changes {listing(foreign)}, which no ACE-Step 1.5 decoder has; use another"
        )
    adapter = rebuildable(adapter)
    with whole(folder) as draft:
        write_adapter(draft, adapter)
    for text in loader_warnings(adapter.shape, list(adapter.modules)):
        warn(text)
    if "." in folder.name:
        warn(f"the official app fails on the dot in the name {folder.name}; rename the folder before loading it there")
    say(f"Wrote {len(adapter.modules)} modules to {folder}")
    return 0
