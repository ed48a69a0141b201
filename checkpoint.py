"""Saving and loading one adapter or one checkpoint, and checking that a checkpoint belongs to a run.

docs/formats.md has the keys of each file.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .runtime import InputError, RunError, is_lfs_pointer, listing, read_json, retry_if_locked, say, short_path
from .settings import ADAPTER_SHAPE, OPTIONS, Settings, TrainConfig, flag, settings_of, without

FORMAT_VERSION = 1
UNFINISHED = ".__writing__"


# What is stored as JSON


class BaseModelRecord(TypedDict):
    name: str | None  # None for a caller's decoder
    family: str  # 2B or XL
    fingerprint: str  # of its weights


class LearnedRecord(TypedDict):
    """The songs that an adapter has learned or was validated on, as fingerprints. It stays in the run's folder."""

    songs: list[str]
    recordings: list[str]  # the whole recordings from which learned tracks were cut
    held_out: list[str]
    without_id: list[str]  # learned songs that would not be recognised if they were prepared again
    complete: bool  # whether the adapter is known to have learned nothing else


class RunIdentity(TypedDict):
    """What a checkpoint must share with the run that resumes it."""

    shape: Settings
    targets: list[str]
    fixed: Settings  # settings that cannot change during a run
    window_size: int  # songs in an update
    songs: dict[str, int]  # each song's checksum
    hints: dict[str, int]  # the same of its hints
    held_out: list[str]
    repeats: dict[str, int]
    repairs_contexts: bool
    learned: LearnedRecord
    base_model: NotRequired[BaseModelRecord]  # known once the model is loaded


class ChangedSongs(TypedDict):
    step: int
    songs: list[str]


class RunRecord(TypedDict):
    """What every checkpoint of a run records of that run."""

    identity: RunIdentity
    settings: Settings  # those of RECIPE
    total_steps: int
    changed_songs: list[ChangedSongs]  # one entry for each resume with --allow-changed-songs
    ranks_with_hints: bool  # whether best/ is chosen by the loss with hints too. The runs of the releases do not
    optimizer: NotRequired[str]  # its class and its groups; the releases did not record it
    engine: NotRequired[str]  # plain or fast; they did not record this either


class StateRecord(TypedDict):
    """The part of a `State` that is not tensors."""

    progress: dict[str, Any]  # the fields of Progress
    scaler: dict[str, Any]  # the GradScaler's state_dict
    optimizer_counters: dict[str, Any]
    weights_checksum: int


class CheckpointRecord(RunRecord, StateRecord):
    """The content of state.json."""


class Measurement(TypedDict):
    """The validation of exactly the weights of one save."""

    val_loss: float
    base_val_loss: float
    gain_error: float
    held_out: bool
    hinted_val_loss: NotRequired[float]
    hinted_base_val_loss: NotRequired[float]
    hinted_gain_error: NotRequired[float]
    hinted_weight: NotRequired[float]  # the share of the loss with hints when saves are ranked


class AdapterMetadata(TypedDict, total=False):
    """How an adapter was trained. It is shared with the adapter, so it holds no path and no song's name."""

    base_model: BaseModelRecord
    songs: int
    settings: Settings
    trigger: str
    triggers: list[str]  # in place of `trigger`, if there are several
    step: int
    validation: Measurement | None  # None if these weights were not measured. The releases did not write the key
    strength: float  # what `convert --strength` has built in
    mix: list[Settings]  # the parts of an adapter that `mix` made
    learned: LearnedRecord  # only in the adapters of earlier releases


# Adapters: LoRA and DoRA in PEFT's form, and LoKr in LyCORIS's

LORA_FILE = "adapter_model.safetensors"
LORA_CONFIG = "adapter_config.json"
LOKR_FILE = "lokr_weights.safetensors"
ADAPTER_FILES = [LORA_FILE, LORA_CONFIG, LOKR_FILE]
ABOUT_KEY = "acestep_lora"  # our entry in a file's metadata
TRIGGER_KEY = "modelspec.trigger_phrase"  # where other programs look for the trigger word
PEFT_STEM = "base_model.model."
PEFT_PARTS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "dora_scale": "lora_magnitude_vector"}
CONVOLUTION = "proj_in.1"  # every other layer that an adapter can change is linear
# The official app misreads a LoKr when one of these is on.
LYCORIS_VARIANTS = ("use_tucker", "use_scalar", "bypass_mode", "rs_lora")

Factors = dict[str, Tensor]  # one module's tensors, by the name of the part


@dataclass
class AdapterWeights:
    """An adapter in memory. Each module has the factors of one kind:

    LoRA: lora_A [rank, in] and lora_B [out, rank]. alpha / rank is already multiplied into lora_B.
    LoKr: lokr_w1 and lokr_w2, each whole or split into _a and _b. Their scale follows from the shape.
    DoRA, and LoKr with weight decomposition, also have dora_scale [out, 1]: the length of each adapted row.
    """

    shape: Settings  # adapter_type and that type's options, under TrainConfig's names
    modules: dict[str, Factors]
    about: AdapterMetadata = field(default_factory=AdapterMetadata)  # empty if another program trained it

    @property
    def is_lokr(self) -> bool:
        return self.shape["adapter_type"] == "lokr"

    @property
    def is_decomposed(self) -> bool:
        return any("dora_scale" in factors for factors in self.modules.values())

    @property
    def trigger_phrase(self) -> str:
        """Return its trigger word, or all of them with commas between. It is empty if none is recorded."""
        return ", ".join(triggers_in(self.about))

    def scale(self, module: str) -> float:
        """Return the number by which the product of this module's factors must still be multiplied."""
        if split_ranks(self.modules[module]):
            return self.shape["lokr_linear_alpha"] / self.shape["lokr_linear_dim"]
        return 1.0

    def not_finite(self) -> list[str]:
        """Return the modules that hold NaN or infinity."""
        return [name for name, factors in self.modules.items() if not all(t.isfinite().all() for t in factors.values())]


def split_ranks(factors: Factors) -> list[int]:
    """Return the inner rank of each LoKr factor that is stored as a product of two."""
    return [len(factors[part]) for part in ("lokr_w1_b", "lokr_w2_b") if part in factors]


def adapter_metadata(record: RunRecord, song_count: int, triggers: list[str]) -> AdapterMetadata:
    """Return what a run's adapters record. Of the songs that is only their number and their trigger words."""
    metadata = AdapterMetadata(
        base_model=record["identity"]["base_model"], songs=song_count, settings=record["settings"]
    )
    if len(triggers) > 1:
        metadata["triggers"] = triggers
    elif triggers:
        metadata["trigger"] = triggers[0]
    return metadata


def triggers_in(metadata: AdapterMetadata) -> list[str]:
    """Return the trigger words that an adapter records."""
    several = metadata.get("triggers")
    words = several if isinstance(several, list) else [metadata.get("trigger")]
    return [str(word) for word in words if word]


def write_adapter(folder: Path, adapter: AdapterWeights) -> None:
    """Write an adapter's files into a folder. The caller makes that atomic."""
    if adapter.not_finite():
        raise RunError("the adapter holds NaN or infinity and was not saved; resume with a lower --lr")
    folder.mkdir(parents=True, exist_ok=True)
    if adapter.is_lokr:
        write_tensors(folder / LOKR_FILE, lycoris_tensors(adapter), safetensors_metadata(adapter))
    else:
        write_tensors(folder / LORA_FILE, peft_tensors(adapter), safetensors_metadata(adapter))
        (folder / LORA_CONFIG).write_bytes(json_text(peft_config(adapter)).encode())


def peft_tensors(adapter: AdapterWeights) -> dict[str, Tensor]:
    tensors = {}
    for name, factors in adapter.modules.items():
        for part, tensor in factors.items():
            if part == "dora_scale":
                tensor = tensor.reshape((1, -1, 1) if name == CONVOLUTION else (-1,))
            tensors[f"{PEFT_STEM}{name}.{PEFT_PARTS[part]}"] = tensor
    return tensors


def peft_config(adapter: AdapterWeights) -> dict[str, Any]:
    # ComfyUI and diffusers ignore this file. With the scale inside lora_B and alpha = rank, they agree with PEFT.
    rank = adapter.shape["rank"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(adapter.modules)}
    return config | {"use_dora": True} if adapter.is_decomposed else config


def lycoris_tensors(adapter: AdapterWeights) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, factors in adapter.modules.items():
        stem = "lycoris_" + name.replace(".", "_")
        tensors |= {f"{stem}.{part}": tensor for part, tensor in factors.items()}
        ranks = split_ranks(factors) or [adapter.shape["lokr_linear_dim"]]
        tensors[f"{stem}.alpha"] = torch.tensor(adapter.scale(name) * ranks[-1])
    return tensors


def lycoris_options(shape: Settings) -> dict[str, Any]:
    return {name.removeprefix("lokr_"): shape[name] for name in ADAPTER_SHAPE["lokr"]}


def safetensors_metadata(adapter: AdapterWeights) -> dict[str, str]:
    """Return the text entries for the header of an adapter's file."""
    # By `learned`, which earlier releases put here, anyone who has a recording could prove that it was trained on.
    public = {name: value for name, value in adapter.about.items() if name != "learned"}
    about = json.dumps({"format_version": FORMAT_VERSION, **public})
    metadata = {ABOUT_KEY: about}
    if trigger := adapter.trigger_phrase:
        metadata[TRIGGER_KEY] = trigger
    if not adapter.is_lokr:
        return metadata | {"format": "pt"}
    # The official app rebuilds a LoKr from this config alone.
    config = lycoris_options(adapter.shape) | dict.fromkeys(LYCORIS_VARIANTS, False)
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in adapter.modules})
    return metadata | {"format": "lycoris", "algo": "lokr", "lokr_config": json.dumps(config)}


def read_metadata(file: Any, key: str = ABOUT_KEY) -> Any:
    """Return the JSON object under this key of a file's metadata, which is empty if the file has none."""
    about = dict(json.loads(file.metadata.get(key, "{}")))
    if about.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{file.path} was written by a newer acestep-lora; update this one")
    return about


def read_adapter(path: Path) -> AdapterWeights:
    """Read an adapter's file in PEFT's or LyCORIS's form. tools/ has the reader of all other forms."""
    file = SafetensorsFile(path)
    try:
        about = read_metadata(file)
        adapter = read_lokr(file, about) if "lokr_config" in file.metadata else read_lora(file, about)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        remedy = "to read other programs' files, copy the project's tools/ folder too"
        raise InputError(f"{file.path} is no plain PEFT or LyCORIS adapter ({error}); {remedy}") from error
    if diverged := adapter.not_finite():
        raise InputError(f"{file.path} holds NaN or infinity in {listing(diverged)}; take an earlier save of its run")
    return adapter


def read_modules(file: "SafetensorsFile", key_pattern: str, our_parts: dict[str, str]) -> dict[str, Factors]:
    modules: dict[str, Factors] = {}
    for key, tensor in file.items():
        if not (match := re.fullmatch(key_pattern, key)):
            raise ValueError(f"it has {key}")
        part = our_parts.get(match["part"], match["part"])
        factor = tensor.float().view(-1, 1) if part == "dora_scale" else tensor.float()
        modules.setdefault(match["module"], {})[part] = factor
    if not modules:
        raise ValueError("it is empty")
    return modules


def read_lora(file: "SafetensorsFile", about: AdapterMetadata) -> AdapterWeights:
    config = read_json(file.path.with_name(LORA_CONFIG))
    variants = [name for name in ("use_rslora", "rank_pattern", "alpha_pattern") if config.get(name)]
    if variants or config.get("init_lora_weights", True) not in (True, "gaussian"):
        raise ValueError(f"its config has {listing(variants) or 'init_lora_weights'}")
    pattern = rf"{PEFT_STEM}(?P<module>.+)\.(?P<part>{'|'.join(PEFT_PARTS.values())})"
    modules = read_modules(file, pattern, {theirs: ours for ours, theirs in PEFT_PARTS.items()})
    for factors in modules.values():
        factors["lora_B"] *= config["lora_alpha"] / config["r"]
    alpha = about.get("settings", {}).get("alpha", config["lora_alpha"])
    shape = {"adapter_type": "dora" if config.get("use_dora") else "lora", "rank": config["r"], "alpha": float(alpha)}
    return AdapterWeights(shape, modules, about)


def read_lokr(file: "SafetensorsFile", about: AdapterMetadata) -> AdapterWeights:
    config = json.loads(file.metadata["lokr_config"])
    if any(config.get(name) for name in LYCORIS_VARIANTS) or config["weight_decompose"] not in (True, False):
        raise ValueError("it is a variant of LoKr")
    modules = read_modules(file, r"lycoris_(?P<module>\w+)\.(?P<part>lokr_w[12](_[ab])?|dora_scale|alpha)", {})
    for factors in modules.values():
        factors.pop("alpha", None)  # the official app goes by the config
    # The official trainer stores every module, with those outside its targets at zero.
    targets = tuple(config.get("target_modules") or ())
    modules = {
        name: one for name, one in modules.items() if name.endswith(targets) or all(map(torch.any, one.values()))
    }
    shape = {name: config.get(name.removeprefix("lokr_"), OPTIONS[name].default) for name in ADAPTER_SHAPE["lokr"]}
    return AdapterWeights({"adapter_type": "lokr", **shape}, modules, about)


# The state that resumes a run

RECORD_FILE = "state.json"
STATE_FILE = "state.safetensors"
TEMPORARY_MARK = "temporary"  # in a checkpoint that is kept only until the next one
CHECKPOINT_FILES = [RECORD_FILE, STATE_FILE, *ADAPTER_FILES, *(f"ema/{name}" for name in ADAPTER_FILES)]


@dataclass
class Progress:
    """Where a run stands. The schedule and every random draw follow from this, so they need not be saved."""

    step: int = 0  # updates made
    epoch: int = 0  # epochs finished
    position: int = 0  # songs of this epoch used up
    skipped: int = 0
    epoch_loss_sum: float = 0.0
    epoch_songs: int = 0
    validated_step: int = 0
    best_loss: float | None = None
    best_step: int = 0
    validations_since_best: int = 0

    def advance(self, songs: int, loss: float | None) -> None:
        """Move past an update. One without a loss was skipped, which uses up its songs but no step."""
        self.position += songs
        if loss is None:
            self.skipped += 1
            return
        self.step += 1
        self.epoch_loss_sum += loss * songs
        self.epoch_songs += songs

    def end_epoch(self) -> float | None:
        """Move to the next epoch, and return the mean loss of this one. It is None if no update was made."""
        mean_loss = self.epoch_loss_sum / self.epoch_songs if self.epoch_songs else None
        self.epoch += 1
        self.position = 0
        self.epoch_loss_sum = 0.0
        self.epoch_songs = 0
        return mean_loss

    def is_best(self, loss: float) -> bool:
        return self.best_loss is None or loss < self.best_loss

    def count_validation(self, loss: float, is_saved_as_best: bool) -> None:
        self.validated_step = self.step
        self.validations_since_best += 1
        if is_saved_as_best:
            self.best_loss = loss
            self.best_step = self.step
            self.validations_since_best = 0

    def forget_best(self) -> None:
        self.best_loss = None
        self.best_step = 0
        self.validations_since_best = 0


@dataclass
class State:
    """All that changes during a run, which is what a checkpoint saves and a resume restores."""

    weights: dict[str, Tensor]
    ema: dict[str, Tensor]  # the weights' moving average, which is empty without --ema-decay
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    is_updating: bool = False

    def __post_init__(self) -> None:
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Mark a change in progress. After an error inside the block the mark stays, and this state is never saved."""
        self.is_updating = True
        yield
        self.is_updating = False

    def optimizer_entries(self) -> dict[str, Any]:
        """Return each weight's optimizer state, and what has changed in the groups, such as Prodigy's step size."""
        entries: dict[str, Any] = {}
        for name, weight in self.weights.items():
            entries |= {f"optimizer/{name}/{key}": one for key, one in self.optimizer.state.get(weight, {}).items()}
        for number, group in enumerate(self.optimizer.param_groups):
            for key, value in group.items():
                if key not in ("params", "lr", "initial_lr") and (
                    isinstance(value, Tensor) or value is not self.initial_groups[number].get(key)
                ):
                    entries[f"optimizer_groups/{number}/{key}"] = value
        return entries

    def check_can_be_saved(self) -> None:
        """Raise if the optimizer has state that a checkpoint would lose, since the run could then never resume."""
        weights = set(self.weights.values())
        unsaveable = [f"state[{key!r:.40}]" for key in self.optimizer.state if key not in weights]
        unsaveable += sorted(self.optimizer.state_dict().keys() - {"state", "param_groups"})
        for key, value in self.optimizer_entries().items():
            parts = value if isinstance(value, list | tuple) else [value]
            if not isinstance(value, Tensor) and not all(isinstance(part, int | float | str | None) for part in parts):
                unsaveable.append(key)
        if unsaveable:
            raise RunError(
                f"the state of {type(self.optimizer).__name__} cannot be saved ({listing(unsaveable, 3)}); "
                "keep it as tensors and numbers, in state[weight] or in a group"
            )

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.ema.items()}
        seen = set()
        for key, value in self.optimizer_entries().items():
            if isinstance(value, Tensor):
                # safetensors refuses a tensor that several weights share, such as bitsandbytes' table of values.
                tensors[key] = value.clone() if id(value) in seen else value
                seen.add(id(value))
        return tensors

    def record(self) -> StateRecord:
        counters = {key: value for key, value in self.optimizer_entries().items() if not isinstance(value, Tensor)}
        return {
            "progress": dataclasses.asdict(self.progress),
            "scaler": self.scaler.state_dict(),
            "optimizer_counters": counters,
            "weights_checksum": self.weights_checksum(),
        }

    def weights_checksum(self) -> int:
        return sum(checksum(name, weight, torch.float32) for name, weight in self.weights.items())

    @torch.no_grad()
    def load(self, checkpoint: "Checkpoint") -> None:
        """Restore the weights, their moving average, the optimizer's state and the GradScaler from a checkpoint."""
        device = next(iter(self.weights.values())).device
        for key, value in (checkpoint.tensors | checkpoint.record["optimizer_counters"]).items():
            group, name, *part = key.split("/")
            value = value.to(device) if isinstance(value, Tensor) else value
            if group == "weights":
                self.weights[name].copy_(value)
            elif group == "optimizer":
                self.optimizer.state[self.weights[name]][part[0]] = value
            elif group == "optimizer_groups":
                self.optimizer.param_groups[int(name)][part[0]] = value
        for name, average in self.ema.items():  # a run may begin to average when it is resumed
            average.copy_(checkpoint.tensors.get(f"average/{name}", self.weights[name]))
        checkpoint.tensors.clear()
        if checkpoint.record["scaler"]:
            self.scaler.load_state_dict(checkpoint.record["scaler"])
        if self.weights_checksum() != checkpoint.record["weights_checksum"]:
            raise InputError(f"the weights loaded from {checkpoint.path} are not the saved ones; resume from another")


class Checkpoint(NamedTuple):
    path: Path
    record: CheckpointRecord
    tensors: dict[str, Tensor]

    @property
    def step(self) -> int:
        return self.record["progress"]["step"]


class DamagedCheckpoint(InputError):
    pass


def record_digest(record: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def encode_with_digests(record: CheckpointRecord, folder: Path) -> bytes:
    """Return the content of state.json, with digests that reveal damage to it or to the files beside it."""
    files = {name: file_digest(folder / name) for name in CHECKPOINT_FILES[1:] if (folder / name).exists()}
    content = {"format_version": FORMAT_VERSION, **record, "files": files}
    return json_text(content | {"sha256": record_digest(content)}).encode("utf-8", "backslashreplace")


def read_record(path: Path) -> CheckpointRecord:
    """Read a checkpoint's state.json, after checking that none of its files is damaged."""
    if not (path / RECORD_FILE).exists():
        raise DamagedCheckpoint(f"{path} has no resume state ({RECORD_FILE}); if it is an adapter, use --init-from")
    try:
        record = read_json(path / RECORD_FILE, "resume from another checkpoint")
    except InputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        raise DamagedCheckpoint(f"{path} is damaged: {error}") from error
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, newer than this trainer's {FORMAT_VERSION}; upgrade it")
    if record.pop("sha256", None) != record_digest(record):
        raise DamagedCheckpoint(f"{path} is damaged: {RECORD_FILE} is not as it was saved; resume from another")
    for name, digest in record["files"].items():
        if not (path / name).is_file() or file_digest(path / name) != digest:
            raise DamagedCheckpoint(f"{path} is damaged: {name} is not as it was saved; resume from another")
    return upgraded(record)


def read_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path, read_record(path), dict(SafetensorsFile(path / STATE_FILE).items()))


# Whether a checkpoint belongs to this run


def differences(old: Settings, new: Settings) -> list[str]:
    """Return a sentence for each setting whose value has changed."""
    return [
        f"{flag(name)} was {old[name]} and is now {new[name]}" for name in new if old.get(name, new[name]) != new[name]
    ]


def changed_songs(then: RunIdentity, now: RunIdentity) -> list[str]:
    """Return the songs that both runs have, but with different values."""
    pairs = [(then["songs"], now["songs"]), (then["hints"], now["hints"])]
    return sorted({name for old, new in pairs for name, checksum in new.items() if old.get(name, checksum) != checksum})


def different_run(resumed: Checkpoint, reasons: list[str]) -> InputError:
    return InputError(
        f"{resumed.path} belongs to a different run: {'; '.join(reasons)}. "
        "Resume with its settings (--config run_config.json), or start a new run from it with --init-from."
    )


def check_can_inherit(resumed: Checkpoint, given: TrainConfig) -> None:
    """Raise if a given setting contradicts what the run would inherit, and name the setting that the caller changed."""
    then = resumed.record["identity"]
    reasons = differences(then["fixed"], settings_of(given, ["optimizer_type"]))
    if given.early_stop_patience and not then["held_out"]:
        reasons.append("it holds no song out, which --early-stop-patience needs")
    if reasons:
        raise different_run(resumed, reasons)


def check_same_optimizer(resumed: Checkpoint, then: str, now: str) -> None:
    if then != now:
        raise InputError(
            f"the optimizer of {resumed.path} was {then}, and is now {now}. "
            "Pass the same `optimizer=` as then, or start a new run from it with init_from."
        )


def check_same_run(resumed: Checkpoint, now: RunIdentity, allow_changed_songs: bool) -> None:
    """Raise if the run differs from the checkpoint's in a way that resuming cannot bridge."""
    then = resumed.record["identity"]
    reasons = differences(then["shape"] | then["fixed"], now["shape"] | now["fixed"])
    if then["window_size"] != now["window_size"]:
        product = "--batch-size x --gradient-accumulation x processes"
        reasons.append(f"an update had {then['window_size']} songs and now has {now['window_size']} ({product})")
    if added := sorted(now["songs"].keys() - then["songs"].keys()):
        reasons.append(f"songs added: {listing(added)}")
    if missing := sorted(then["songs"].keys() - now["songs"].keys()):
        reasons.append(f"songs missing: {listing(missing)}")
    if not (added or missing) and then["repeats"] != now["repeats"]:
        reasons.append("the songs are repeated differently (--song-repeats, --dataset-repeats)")
    if other_targets := sorted(set(now["targets"]) ^ set(then["targets"])):
        reasons.append(f"the target modules differ in {listing(other_targets, 3)}")
    if "base_model" in now and then["base_model"]["fingerprint"] != now["base_model"]["fingerprint"]:
        reasons.append(f"the base model was {then['base_model']['name']} and now has other weights")
    if reasons:
        raise different_run(resumed, reasons)
    if (changed := changed_songs(then, now)) and not allow_changed_songs:
        raise InputError(
            f"since {resumed.path} was saved, these songs changed: {listing(changed)}. If they were only prepared "
            "again, or their captions corrected, add --allow-changed-songs to go on with them."
        )


def accept_resume(resumed: Checkpoint, record: RunRecord, allow_changed_songs: bool) -> list[ChangedSongs]:
    """Make the checks that need the loaded model, and print all that differs. Return the record's changed_songs."""
    check_same_run(resumed, record["identity"], allow_changed_songs)
    total_steps = record["total_steps"]
    if resumed.step > total_steps:
        raise InputError(f"{resumed.path} is past this run's {total_steps} updates; raise --epochs or --max-steps")
    say(f"Resuming from {short_path(resumed.path)}, after step {resumed.step}")
    if (planned_steps := resumed.record["total_steps"]) != total_steps:
        say(f"The schedule changes from {planned_steps} to {total_steps} updates; the rate follows the new one")
    for change in differences(resumed.record["settings"], without(record["settings"], ["stop_when_learned"])):
        say(f"Note: {change}")
    if resumed.record.get("engine", record["engine"]) != record["engine"] and record["settings"].get("dropout"):
        engines = f"the {resumed.record['engine']} engine and goes on in the {record['engine']} one"
        say(
            f"Note: the run began in {engines}, which draws other dropout masks, so it will differ from an unbroken run"
        )
    changed = changed_songs(resumed.record["identity"], record["identity"])
    if not changed:
        return resumed.record["changed_songs"]
    say(f"Note: going on with other values in {listing(changed)}")
    return [*resumed.record["changed_songs"], {"step": resumed.step, "songs": changed}]


# Older records


def upgraded(record: dict[str, Any]) -> CheckpointRecord:
    """Return a record with the keys filled in that earlier releases did not write."""
    settings = {"scheduler_type": "cosine", "shift": 3.0, "loss_weighting": "none", "hint_ratio": 0.0}
    settings["stop_when_learned"] = False
    identity = {"hints": {}, "repeats": {}, "repairs_contexts": False} | record["identity"]
    if "held_out" not in identity:  # the seed alone decided
        seed, share = identity["fixed"]["seed"], identity["fixed"]["val_split"]
        names = sorted(name for name in identity["songs"] if not name.startswith("--preserve-dir's "))
        order = np.random.default_rng([seed, 2, 0, 0, 0]).permutation(len(names))
        count = max(1, round(len(names) * share)) if share else 0
        identity["held_out"] = [names[number] for number in order[:count]]
    filled: dict[str, Any] = {"changed_songs": [], "ranks_with_hints": False} | record
    filled |= {"settings": settings | record["settings"], "identity": identity}
    return cast(CheckpointRecord, filled)


# Safetensors files


def safetensors_header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """Return the header of a safetensors file that holds the tensors in this order."""
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.").removesuffix("fn").upper()
        dtype = dtype.replace("FLOAT", "F").replace("UINT", "U").replace("INT", "I")
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file.

    The library's own writer renames a hidden file, which fails if a virus scanner has opened it.
    """
    widest_first = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))  # so all are aligned
    with path.open("wb") as file:
        file.write(safetensors_header(widest_first, metadata))
        file.writelines(map(raw_bytes, widest_first.values()))


def raw_bytes(tensor: Tensor) -> memoryview:
    values = tensor.detach().cpu().contiguous()
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class SafetensorsFile:
    """A reader that holds its file open only while reading, and returns copies. Windows locks a mapped file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.keys()}
            self.tensors = {name: StoredTensor(one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}

    def opened(self) -> Any:
        try:
            with retry_if_locked(self.path.open, "rb"):
                return safe_open(self.path, "pt")
        except (SafetensorError, OSError) as error:
            raise self.damaged(error) from error

    def damaged(self, error: Exception) -> Exception:
        if isinstance(error, PermissionError):
            return error
        if is_lfs_pointer(self.path):
            return InputError(f"{self.path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return InputError(f"{self.path} is not a whole safetensors file ({error}); get it again")

    def read(self, name: str) -> Tensor:
        with self.opened() as file:
            return file.get_tensor(name).clone()

    def items(self) -> Iterator[tuple[str, Tensor]]:
        with self.opened() as file:
            for name in self.tensors:
                yield name, file.get_tensor(name).clone()


def checksum(name: str, tensor: Tensor, dtype: torch.dtype) -> int:
    return zlib.crc32(raw_bytes(tensor.to("cpu", dtype)), zlib.crc32(name.encode()))


def file_digest(path: Path) -> str:
    with retry_if_locked(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Files that appear whole or not at all


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder, and give it the real name once it is on the disk."""
    temporary = temporary_for(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(temporary)
    try:
        yield temporary
        written = sorted(filter(Path.is_file, [temporary, *temporary.rglob("*")]))
        for file in written:
            retry_if_locked(flush_to_disk, file)
        if not path.is_dir():
            retry_if_locked(os.replace, temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise
    # Into a folder that exists the files move one by one. Until the last has, the temporary folder shows that.
    if temporary.exists():
        for file in written:
            target = path / file.relative_to(temporary)
            target.parent.mkdir(parents=True, exist_ok=True)
            retry_if_locked(os.replace, file, target)
        remove(temporary)
    # The name is on the disk once its folder is. Windows and some network drives cannot flush one.
    with contextlib.suppress(OSError):
        flush_to_disk(path.parent)


def temporary_for(path: Path) -> Path:
    """Return the temporary path for writing this one.

    An existing folder may be a disk of its own, so its temporary path lies inside it.
    """
    return path / UNFINISHED if path.is_dir() else path.with_name(f".{path.name}{UNFINISHED}")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        retry_if_locked(shutil.rmtree, path)
    else:
        retry_if_locked(path.unlink, True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, content: object) -> None:
    write_text(path, json_text(content))
