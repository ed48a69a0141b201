"""Measures each adapter's gain over the base model on a folder of songs, on the same draws. The best comes first."""

import argparse
import contextlib
import json
import math
import sys
from typing import Any, NamedTuple

import torch

from ...acestep_lora import all_finite, flow_loss, predict, validation_metrics
from ...data import (
    NOTHING_LEARNED,
    Dataset,
    Song,
    SongLoss,
    Split,
    check_songs,
    open_tensor_dir,
    song_fingerprints,
    to_batch,
    usable_songs,
)
from ...decoder import BaseModel
from ...injection import attach
from ...run_folder import ValidationMetrics, find_adapter, learned_record, run_dir_for_adapter
from ...runtime import RunError, choose_device, inline, is_out_of_memory, listing, progress_bar, say, user_path
from ...settings import OPTIONS, Facts, TrainConfig, resolve
from ..arguments import add_model_flags, command_parser, number
from ..history import Score
from ..inference import add_decoder_flags, inference_model
from .choice import ChosenAdapter, adapter_paths, add_adapter_flags, check_fingerprints, fitting_base_model, read_chosen
from .facts import recorded


class Result(NamedTuple):
    adapter: ChosenAdapter
    learned: list[Song]
    on_all: ValidationMetrics | None  # as a validation's line; None if a loss is not finite
    on_others: ValidationMetrics | None  # the same without the learned songs, if there are both kinds


@torch.no_grad()
def losses_of(model: BaseModel, data: Dataset, description: str) -> list[SongLoss]:
    losses = []
    for examples in progress_bar(data.validation_examples(hinted=False), description, total=len(data.songs)):
        for example in examples:
            batch = to_batch(example, model.null_condition, model.device)
            loss = flow_loss(predict(model, batch), batch.noise - batch.clean, batch.t)
            losses.append(example.with_loss(float(loss)))
    return losses


def result_of(adapter: ChosenAdapter, model: BaseModel, data: Dataset, base_losses: list[SongLoss]) -> Result:
    record = learned_record(adapter.weights, run_dir_for_adapter(find_adapter(adapter.path))) or NOTHING_LEARNED
    learned = [song for song in data.songs if not song_fingerprints([song]).isdisjoint(record["songs"])]
    with attach(model.decoder, adapter.weights, adapter.strength, adapter.path):
        losses = losses_of(model, data, inline(adapter.path.name))
    if not all_finite(losses):
        return Result(adapter, learned, None, None)
    others = {song.name for song in data.songs if song not in learned}
    ours, base = ([one for one in both if one.song in others] for both in (losses, base_losses))
    return Result(
        adapter,
        learned,
        validation_metrics(losses, base_losses),
        validation_metrics(ours, base) if learned and others else None,
    )


def results_for(options: argparse.Namespace) -> list[Result]:
    config = TrainConfig(tensor_dir=options.tensor_dir, seed=options.seed, chunk_duration=options.chunk_duration)
    checked_songs = check_songs(open_tensor_dir(str(options.tensor_dir)))
    weights = {path: read_chosen(path) for path in dict.fromkeys(adapter_paths(options))}
    strengths = dict.fromkeys(options.strength or [1.0])
    adapters = [ChosenAdapter(path, strength, weights[path]) for path in weights for strength in strengths]
    model_name = options.model
    if not model_name and not any(recorded(one, "name") for one in weights.values()):
        model_name = next((song.model for song in checked_songs.good if song.model), None)
    source = fitting_base_model(adapters, model_name, options.checkpoint_dir)
    songs = usable_songs(checked_songs, source.config, options.skip_invalid)
    resolved = resolve(config, Facts(model_name=source.name, is_turbo=source.config.is_turbo))
    data = Dataset(Split(songs, songs, resolved), [], source.config, resolved, silence=None)

    frames = max(map(data.frames_used, songs))
    rows = max(song.rows for song in songs)
    with inference_model(source, choose_device(options.device), options, frames, rows) as model:
        check_fingerprints(adapters, source, model.fingerprint)
        base_losses = losses_of(model, data, "Base model")
        if not all_finite(base_losses):
            raise RunError("the base model's loss is not finite; try --precision fp32")
        results = [result_of(adapter, model, data, base_losses) for adapter in adapters]
    return sorted(results, key=lambda result: result.on_all["val_loss"] if result.on_all else math.inf)


def as_json(result: Result) -> dict[str, Any]:
    line = result.on_all
    return {
        "adapter": str(result.adapter.path),
        "strength": result.adapter.strength,
        "gain": 100 * Score.of(line).gain if line else None,
        "gain_error": 100 * line["gain_error"] / line["base_val_loss"] if line else None,
        "gain_by_song": {song: 100 * Score(*losses).gain for song, *losses in line["by_song"]} if line else {},
        "learned_songs": [song.name for song in result.learned],
    }


def gain_text(line: ValidationMetrics | None) -> str:
    return f"{Score.of(line).gain:+.2%} (noise ±{Score.of(line).noise:.2%})" if line else "not finite"


def show(result: Result) -> None:
    say(f"{gain_text(result.on_all)}  {inline(result.adapter.path)} at strength {result.adapter.strength:g}")
    if result.learned:
        others = f" On the other songs: {gain_text(result.on_others)}" if result.on_others else ""
        say(f"  It has learned {listing((song.title for song in result.learned), 3)}, which flatters it.{others}")


def main(arguments: list[str]) -> int:
    parser = command_parser("score", __doc__)
    add = parser.add_argument
    add_adapter_flags(parser, required=True, strengths="each adapter is measured at each")
    add(
        "--tensor-dir", type=user_path, required=True, help="the songs to measure on, best ones that no adapter learned"
    )
    add("--json", action="store_true", help="print JSON")
    add(
        "--seed", type=number(int, least=0), default=OPTIONS["seed"].default, help="of the noise (default: %(default)s)"
    )
    add("--chunk-duration", metavar="SECONDS", help="measure on a crop of each song, which is quicker")
    add("--skip-invalid", action="store_true", help="measure on the good songs if some are bad")
    add_model_flags(parser, None)
    add_decoder_flags(parser)
    options = parser.parse_args(arguments)
    try:
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            results = results_for(options)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("out of memory; try --quantize int8, or --chunk-duration 60") from error
    if options.json:
        sys.stdout.write(json.dumps(list(map(as_json, results)), indent=2) + "\n")
    else:
        say("Gain over the base model, best first:")
        for result in results:
            show(result)
    return 0
