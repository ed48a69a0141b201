"""The --audio-dir line: from audio files to an exported adapter, by drafting, preparing and training in turn."""

import argparse
import itertools
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from ..acestep_lora import train
from ..checkpoint import FORMAT_VERSION
from ..data import song_paths
from ..decoder import Decoder, choose_model
from ..injection import choose_targets
from ..run_folder import Origin, checkpoint_to_resume, locked, origin_of_adapter
from ..runtime import (
    InputError,
    RunError,
    Signals,
    choose_device,
    inline,
    process_info,
    say,
    short_path,
    user_path,
    verbosity,
    warn,
)
from ..settings import (
    INFO_FILE,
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
    without,
)
from . import again
from .adapters.convert import Conversion
from .adapters.export import export_failure
from .adapters.exported import is_export_current
from .adapters.reading import read_initial_adapter
from .answer import answer_for, as_text
from .arguments import command_line
from .describe import drafts
from .describe.captions import DEFAULT_SIZE
from .describe.stages import DEFAULT_WHISPER, Drafting
from .encoders.parts import require_audio_extra
from .history import History
from .lines import LineRecord, read_line, running, without_flags
from .listeners import require_extras
from .models import find_model
from .readers import being_read
from .report.page import Activity, write_report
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

    @cached_property
    def config(self) -> TrainConfig:
        """Return the line's own settings, without any that --resume-from takes from a run."""
        own = TrainConfig(**settings_from_flags(without(self.typed, ["resume_from"])))
        return replace(own, resume_from=self.typed.get("resume_from", own.resume_from))

    def record(self, plan: Plan, then: LineRecord | None) -> LineRecord:
        """Return what the run keeps of this line. Its words are those that go on once the run has begun."""
        config = self.config
        words = without_flags(self.words, "--overwrite")
        if config.resume_from != "latest":
            words = without_flags(words, "--resume-from")
        if config.overwrite and "overwrite" not in self.typed:  # it stands in a --config file
            words.append("--no-overwrite")
        return LineRecord(
            format_version=FORMAT_VERSION,
            words=words,
            working_dir=os.getcwd(),
            output_dir=os.path.abspath(user_path(config.output_dir)),
            describes=bool(self.drafting or (then and then["describes"])),
            settings=again.settings_to_compare(config),
            songs=again.songs_to_compare(plan),
        )

    @property
    def only_shows(self) -> bool:
        return self.options.dry_run or self.options.show is not None

    @property
    def trains(self) -> bool:
        return not (self.only_shows or self.options.preprocess_only)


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
        largest = Decoder(config_of(REAL_XL))  # no model has other names, or more layers
    choose_targets(largest, resolve(config, Facts()))
    with locked(Path(config.output_dir)):
        if config.resume_from != "latest":
            checkpoint_to_resume(config)
    if config.preserve_dir:
        song_paths(Path(config.preserve_dir))
    if config.sample_prompts:
        read_prompts(Path(config.sample_prompts))


def model_of_first_adapter(config: TrainConfig, earlier: History | None) -> str | None:
    """Return the model that --init-from's adapter records, for which the songs must be prepared."""
    if not config.init_from:
        return None
    if earlier:  # that adapter may be gone by now
        origin = Origin(run_dir=earlier.folder, base_model=earlier.info["base_model"])
    else:
        origin = origin_of_adapter(Path(config.init_from), read_initial_adapter)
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


def with_drafts(album: Album, plan: Plan, config: TrainConfig) -> Plan:
    """Draft what the line asks for, and return the plan that reads those drafts."""
    if not album.drafting:
        return plan
    drafts.describe(plan, album.drafting, Machine(config.checkpoint_dir, config.device))
    return plan_songs(plan.request)


def prepare_songs(album: Album, plan: Plan, config: TrainConfig, undo: ExitStack) -> None:
    """Write the tensors. They are held against other commands until `undo`."""
    machine = Machine(config.checkpoint_dir, config.device)
    prepare.tell_of_remembered_flags(plan)
    plan.notes.tell()
    prepare.refuse_guesses(plan, plan.songs, album.words, album.options.add)
    prepare.show_songs(plan.songs)
    if not (config.skip_invalid and usable(plan.songs)):
        check_left_out(plan, config)
    write_plan(plan, machine, then=lambda: undo.enter_context(being_read(plan.tensors.path)))
    check_left_out(plan, config)


def check_left_out(plan: Plan, config: TrainConfig) -> None:
    try:
        prepare.raise_if_left_out(plan.songs)
    except prepare.SongsLeftOut as error:
        if not (config.skip_invalid and usable(plan.songs)):
            raise RunError(f"{error}\nMend them, or add --skip-invalid to train on the rest.") from error
        warn(str(error))


def config_to_run(album: Album, earlier: History | None) -> TrainConfig:
    """Return the line's settings. Where its folder holds a run, they resume that."""
    own = album.config
    additions: Settings = {}
    # A run that has saved nothing yet is resumed too, which starts it afresh.
    if (user_path(own.output_dir) / INFO_FILE).is_file() and not (own.resume_from or own.overwrite):
        additions = {"resume_from": "latest"} | (again.length_settings(earlier, own) if earlier else {})
    return with_absolute_paths(TrainConfig(**settings_from_flags(album.typed | additions)))


def check_is_same_run(album: Album, plan: Plan, config: TrainConfig, earlier: History, then: LineRecord | None) -> None:
    if not album.drafting:
        prepare.refuse_guesses(plan, plan.songs, album.words, album.options.add)
    if not config.skip_invalid:
        check_left_out(plan, config)
    again.refuse_if_different(earlier, then, album.record(plan, then), album.config)


def tell_of_finished_run(history: History, config: TrainConfig) -> None:
    """Say where the adapter is. An export that is missing or out of date is written first."""
    say(f"{inline(short_path(history.folder))} has finished, after {history.step} updates")
    with locked(history.folder):
        if history.recommended and not is_export_current(history):
            conversion = Conversion(history.folder / history.recommended.name, 1, config.model, config.checkpoint_dir)
            try:
                conversion.export(history.folder)
            except (InputError, OSError) as error:
                raise export_failure(history, error) from error
            write_report(history, Activity())
    say("\n" + as_text(answer_for(history), history.folder))


def run_stages(album: Album, signals: Signals, undo: ExitStack) -> int:
    own = album.config
    earlier = again.earlier_run(with_absolute_paths(own)) if album.trains else None
    config = config_to_run(album, earlier)
    require_audio_extra("--audio-dir")
    if album.drafting:
        drafts.check(album.drafting, Machine(config.checkpoint_dir, config.device))
    if album.trains:
        check_training(config)
    flags = vars(album.options) | {"model": model_of_first_adapter(config, earlier) or config.model}
    tensor_dir = Path(config.tensor_dir) if config.tensor_dir else None
    plan = plan_for(prepare.request_of(album.options.audio_dir, tensor_dir, flags))
    if album.only_shows:
        prepare.preview(with_drafts(album, plan, config), album.options.show, album.words, album.options.add)
        return 0

    then = read_line(earlier.folder) if earlier else None
    if earlier:
        check_is_same_run(album, plan, config, earlier, then)
        is_asked_to_resume = own.resume_from or own.allow_changed_songs
        if earlier.is_finished and not is_asked_to_resume and not again.asks_for_more(earlier, own):
            tell_of_finished_run(earlier, config)
            return 0
        # The songs and their text are known to be the same, so tensors that were encoded again may round otherwise.
        config.allow_changed_songs |= bool(then) and not config.preserve_dir
    prepare.check_can_write(plan.tensors.path)
    if not earlier or own.allow_changed_songs:
        plan = with_drafts(album, plan, config)
    line = album.record(plan, then)
    prepare_songs(album, plan, config, undo)
    if not album.trains:
        return 0

    with running(line):
        result = train(replace(config, tensor_dir=str(plan.tensors.path)), listeners=[signals], stop=signals.stop)
    if result.finished:
        return 0
    say(f"To go on, run:\n{command_line(line['words'])}")
    return signals.status


def run(album: Album, signals: Signals) -> int:
    if process_info().world_size > 1:
        raise InputError("every process of torchrun would prepare the songs; run `prepare` once, and then train")
    try:
        with verbosity(album.config.verbose or not album.trains), ExitStack() as undo:
            return run_stages(album, signals, undo)
    except SystemExit:  # a signal before the first step. Drafts and tensors are kept as they are made
        say(f"Stopped. To go on, run:\n{command_line(album.words)}")
        return signals.status
