"""Makes audio from a caption, lyrics and metas, or a cover of a song, with or without adapters."""

import os

from ...runtime import InputError, inline, user_path
from ..adapters.choice import add_adapter_flags, chosen_adapters
from ..arguments import command_parser
from ..encoders.parts import require_audio_extra
from .takes import Take, add_sampling_flags, request_of, write_takes


def main(arguments: list[str]) -> int:
    parser = command_parser("sample", __doc__)
    parser.add_argument("--output", type=user_path, required=True, help="the .wav file to write")
    add_adapter_flags(parser, required=False)
    parser.add_argument("--compare", action="store_true", help="also write the base model's version, as NAME.base.wav")
    add_sampling_flags(parser)
    options = parser.parse_args(arguments)
    if options.output.suffix.lower() != ".wav" or os.path.isdir(options.output):
        raise InputError(f"--output {inline(options.output)} is not a .wav file's name; give one, such as song.wav")
    if options.compare and not options.adapter:
        raise InputError("--compare needs an adapter; add --adapter")
    base_version = options.output.with_suffix(".base.wav")
    for path in [options.output, base_version] if options.compare else [options.output]:
        if os.path.lexists(path):
            raise InputError(f"{inline(path)} already exists; choose another --output, or remove it")
    require_audio_extra("sample")
    request = request_of(options)
    takes = [Take(options.output, chosen_adapters(options))]
    if options.compare:
        takes.insert(0, Take(base_version, []))
    write_takes(takes, request, options)
    return 0
