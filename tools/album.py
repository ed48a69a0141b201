"""From audio files to an exported adapter in one command: drafting, preparing and training in turn."""

import sys
from pathlib import Path

import torch

from .. import acestep_lora
from ..acestep_lora import run_training
from ..data import song_paths
from ..decoder import Decoder, choose_model
from ..injection import choose_targets
from ..run_folder import checkpoint_to_resume, checkpoints_in, find_origin, locked
from ..runtime import RunError, Signals, format_command, say, warn
from ..settings import Facts, TrainConfig, parse_flags, require_optimizer, resolve, with_absolute_paths
from .adapters.reading import read_initial_adapter
from .describe import drafts
from .listeners import require_extras
from .models import find_model
from .songs import prepare
from .sound.prompt import read_prompts
from .synthetic import REAL_XL, config_of


def check_training(config: TrainConfig) -> None:
    """All that can be judged before there are tensors, and without a download."""
    require_optimizer(config)
    require_extras(config)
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
    """The songs must be prepared for the model that --init-from's adapter records."""
    resumes = config.resume_from and (config.resume_from != "latest" or checkpoints_in(Path(config.output_dir)))
    if not config.init_from or resumes:
        return None
    origin = find_origin(config, read_initial_adapter)
    return choose_model(config, origin.model, [], find_model).reference if origin.model else None


def run_stages(lines: list[list[str]], typed: list[str], signals: Signals) -> int:
    """lines: one of `prepare`, with one of `describe` before it or one of training after it. typed: the user's own."""
    by_command = {line[0] if line[0] in ("describe", "prepare") else "train": line for line in lines}
    describing = drafts.parse(by_command["describe"][1:]) if "describe" in by_command else None
    preparing = prepare.parse(by_command["prepare"][1:])
    config = with_absolute_paths(parse_flags(by_command["train"])) if "train" in by_command else None
    prepare.check(preparing)
    if config:
        check_training(config)
        preparing.model = model_of_first_adapter(config) or preparing.model
    if describing:
        drafts.check(describing)

    try:
        if describing:
            drafts.run(describing)  # `prepare` names the songs that could not be read
        try:
            prepare.run(preparing)
        except prepare.SongsLeftOut as error:
            if not (config and config.skip_invalid):
                raise RunError(f"{error}\nMend them, or add --skip-invalid to train on the rest.") from error
            warn(str(error))
        return run_training(by_command["train"], signals) if config else 0
    except SystemExit:  # a signal before the first step. Drafts and tensors are kept as they are made
        say(f"Stopped. To go on, run:\n{format_command([sys.executable, acestep_lora.__file__, *typed])}")
        return signals.status
