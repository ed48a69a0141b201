"""The --audio-dir line: from audio files to an exported adapter, by drafting, preparing and training in turn."""

import argparse
import itertools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..acestep_lora import run_config
from ..data import song_paths
from ..decoder import Decoder, choose_model
from ..injection import choose_targets
from ..run_folder import checkpoint_to_resume, checkpoints_in, find_origin, locked
from ..runtime import InputError, RunError, Signals, choose_device, process_info, say, user_path, warn
from ..settings import (
    OPTIONS,
    Facts,
    Parser,
    Settings,
    TrainConfig,
    require_optimizer,
    resolve,
    settings_from_flags,
    training_parser,
    with_absolute_paths,
)
from .adapters.reading import read_initial_adapter
from .arguments import command_line
from .describe import drafts
from .describe.captions import DEFAULT_SIZE
from .describe.stages import DEFAULT_WHISPER, Drafting
from .encoders.parts import require_audio_extra
from .listeners import require_extras
from .models import find_model
from .readers import being_read
from .songs import prepare
from .songs.planning import Plan, Request, plan_songs
from .songs.song import usable
from .songs.writing import Machine, write_plan
from .sound.prompt import read_prompts
from .synthetic import REAL_XL, config_of

CACHE_FOLDER = "preprocessed_tensors"


@dataclass(frozen=True)
class Album:
    """An --audio-dir line."""

    words: list[str]  # as typed
    options: argparse.Namespace  # the flags of the songs
    typed: Settings  # the flags of training

    @property
    def drafting(self) -> Drafting | None:
        """Return the models that --describe may use. It leaves out those whose values the line gives itself."""
        options = self.options
        if not (options.describe or options.caption_model or options.whisper_model):
            return None
        return Drafting(
            caption_model=None if options.caption else options.caption_model or DEFAULT_SIZE,
            whisper_model=None if options.instrumental else options.whisper_model or DEFAULT_WHISPER,
        )

    @property
    def only_shows(self) -> bool:
        return self.options.dry_run or self.options.show is not None


def album_parser() -> Parser:
    parser = training_parser()
    parser.usage = "%(prog)s (--audio-dir DIR | --tensor-dir DIR) [flags]\n       %(prog)s COMMAND [flags]"
    parser.argument_default = None
    songs = parser.add_argument_group("with --audio-dir")
    songs.add_argument("--audio-dir", type=user_path, metavar="DIR", help="the folder of songs")
    songs.add_argument(
        "--describe", action="store_true", help="draft the lyrics, tempo, key and captions that they lack"
    )
    drafts.add_model_choices(songs)
    prepare.add_flags(songs)
    songs.add_argument("--preprocess-only", action="store_true", help="prepare the tensors, and do not train")
    return parser


def parse(arguments: list[str]) -> Album:
    options = album_parser().parse_args(arguments)
    typed = {name: value for name, value in vars(options).items() if name in OPTIONS or name == "config"}
    TrainConfig(**settings_from_flags(typed))
    return Album(arguments, options, typed)


def check_training(config: TrainConfig) -> None:
    """Check all that can be judged before there are tensors, and without a download."""
    require_optimizer(config)
    require_extras(config)
    choose_device(config.device)
    with torch.device("meta"):
        choose_targets(
            Decoder(config_of(REAL_XL)), resolve(config, Facts())
        )  # no model has other names, or more layers
    with locked(Path(config.output_dir)):
        if config.resume_from != "latest":
            checkpoint_to_resume(config)
    if config.preserve_dir:
        song_paths(Path(config.preserve_dir))
    if config.sample_prompts:
        read_prompts(Path(config.sample_prompts))


def model_of_first_adapter(config: TrainConfig) -> str | None:
    """Return the model that --init-from's adapter records, for which the songs must be prepared."""
    resumes = config.resume_from and (config.resume_from != "latest" or checkpoints_in(Path(config.output_dir)))
    if not config.init_from or resumes:
        return None
    origin = find_origin(config, read_initial_adapter)
    return choose_model(config, origin.model, [], find_model).reference if origin.model else None


def plan_in_cache(request: Request) -> Plan:
    """Plan the songs for a cache that is named after their folder, and numbered if another album has that name."""
    name = request.folder.name
    for number in itertools.count(1):
        cache = user_path(Path(CACHE_FOLDER, f"{name}_{number}" if number > 1 else name))
        plan = plan_songs(replace(request, tensor_dir=cache, is_cache=True))
        if plan.replaced or not plan.tensors.files:
            break
    return plan


def plan_for(request: Request) -> Plan:
    return plan_songs(request) if request.tensor_dir else plan_in_cache(request)


def prepare_songs(album: Album, plan: Plan, config: TrainConfig, undo: ExitStack) -> Plan:
    """Draft what is asked for, and write the tensors. They are held against other commands until `undo`."""
    machine = Machine(config.checkpoint_dir, config.device)
    if album.drafting:
        drafts.describe(plan, album.drafting, machine)
        plan = plan_songs(plan.request)
    if album.only_shows:
        prepare.preview(plan, album.options.show, album.words, album.options.add)
        return plan
    prepare.tell_of_remembered_flags(plan)
    plan.notes.tell()
    prepare.refuse_guesses(plan, plan.songs, album.words, album.options.add)
    prepare.show_songs(plan.songs)
    if not (config.skip_invalid and usable(plan.songs)):
        check_left_out(plan, config)
    write_plan(plan, machine, then=lambda: undo.enter_context(being_read(plan.tensors.path)))
    check_left_out(plan, config)
    return plan


def check_left_out(plan: Plan, config: TrainConfig) -> None:
    try:
        prepare.raise_if_left_out(plan.songs)
    except prepare.SongsLeftOut as error:
        if not (config.skip_invalid and usable(plan.songs)):
            raise RunError(f"{error}\nMend them, or add --skip-invalid to train on the rest.") from error
        warn(str(error))


def run(album: Album, signals: Signals) -> int:
    if process_info().world_size > 1:
        raise InputError("every process of torchrun would prepare the songs; run `prepare` once, and then train")
    config = with_absolute_paths(TrainConfig(**settings_from_flags(album.typed)))
    trains = not (album.only_shows or album.options.preprocess_only)
    require_audio_extra("--audio-dir")
    if album.drafting:
        drafts.check(album.drafting, Machine(config.checkpoint_dir, config.device))
    if trains:
        check_training(config)
    flags = vars(album.options) | {"model": model_of_first_adapter(config) or config.model}
    request = prepare.request_of(album.options.audio_dir, Path(config.tensor_dir) if config.tensor_dir else None, flags)
    try:
        with ExitStack() as undo:
            plan = plan_for(request)
            if not album.only_shows:
                prepare.check_can_write(plan.tensors.path)
            plan = prepare_songs(album, plan, config, undo)
            return run_config(replace(config, tensor_dir=str(plan.tensors.path)), signals) if trains else 0
    except SystemExit:  # a signal before the first step. Drafts and tensors are kept as they are made
        say(f"Stopped. To go on, run:\n{command_line(album.words)}")
        return signals.status
