"""A run on disk: atomic writes, adapters as safetensors, the state that resumes it, and its folder.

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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .settings import (
    ADAPTER_SHAPE,
    CONFIG_FILE,
    DERIVED,
    INFO_FILE,
    OPTIMIZER_BYTES,
    OPTIONS,
    InputError,
    RunError,
    Settings,
    TrainConfig,
    filled_in,
    flag,
    is_lfs_pointer,
    listing,
    patiently,
    read_json,
    say,
    settings_of,
    size_text,
    warn,
)

FORMAT_VERSION = 1
UNFINISHED = ".__writing__"
LOCK_FILE = ".lock"
LONGEST_INNER_PATH = 70  # characters, of what a run writes inside its folder


# Files that appear whole or not at all


def temporary_for(path: Path) -> Path:
    """A folder that exists may be a disk of its own, so its temporary one lies inside it."""
    return path / UNFINISHED if path.is_dir() else path.with_name(f".{path.name}{UNFINISHED}")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, for a file or a folder, which gets the real name once it is on the disk."""
    temporary = temporary_for(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(temporary)
    try:
        yield temporary
        written = sorted(filter(Path.is_file, [temporary, *temporary.rglob("*")]))
        for file in written:
            patiently(flush_to_disk, file)
        if not path.is_dir():
            patiently(os.replace, temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise
    # Into a folder that exists the files move one by one. Until the last has, the temporary folder shows that.
    if temporary.exists():
        for file in written:
            target = path / file.relative_to(temporary)
            target.parent.mkdir(parents=True, exist_ok=True)
            patiently(os.replace, file, target)
        remove(temporary)
    # The name is on the disk once its folder is. Windows and some network drives cannot flush one.
    with contextlib.suppress(OSError):
        flush_to_disk(path.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        patiently(shutil.rmtree, path)
    else:
        patiently(path.unlink, True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, content: object) -> None:
    write_text(path, json_text(content))


def safetensors_header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """For a file that holds the tensors in this order."""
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
    """As safetensors. The library's writer renames a hidden file, which fails if a virus scanner has opened it."""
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
    """It is open only while it is read, and gives copies, because a mapped file stays locked on Windows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.keys()}
            self.tensors = {name: StoredTensor(one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}

    def opened(self) -> Any:
        try:
            with patiently(self.path.open, "rb"):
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
    with patiently(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this process the folder's only writer. A new folder into which nothing was written is removed again."""
    is_new = not folder.exists()
    probe = folder / str(os.getpid()).rjust(LONGEST_INNER_PATH, "_")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.mkdir(exist_ok=True)
        remove(probe)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another, with a short path") from error
    try:
        lock = filelock.FileLock(folder / LOCK_FILE).acquire(timeout=1)  # a scanner may hold this file too
    except filelock.Timeout as error:
        # On a drive without the system's locks, the file itself is the lock, and it outlives a kill.
        remedy = f"stop it or choose another folder. If none is running, delete {folder / LOCK_FILE}"
        raise InputError(f"another run is using {folder}; {remedy}") from error
    except (OSError, NotImplementedError) as error:
        raise InputError(f"{folder} cannot be locked ({error}); choose one on a local disk") from error
    try:
        with lock:
            yield
    finally:
        with contextlib.suppress(OSError):
            if is_new and set(os.listdir(folder)) <= {LOCK_FILE}:
                shutil.rmtree(folder)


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
    about: dict[str, Any] = field(default_factory=dict)  # how it was trained, if we trained it

    @property
    def is_lokr(self) -> bool:
        return self.shape["adapter_type"] == "lokr"

    @property
    def is_decomposed(self) -> bool:
        return any("dora_scale" in factors for factors in self.modules.values())

    @property
    def trigger_phrase(self) -> str:
        """Return its trigger word, or all of them with commas between. It is empty if none is recorded."""
        several = self.about.get("triggers")
        return ", ".join(map(str, several)) if isinstance(several, list) else str(self.about.get("trigger") or "")

    def scale(self, module: str) -> float:
        """What the product of this module's factors is still to be multiplied by."""
        if split_ranks(self.modules[module]):
            return self.shape["lokr_linear_alpha"] / self.shape["lokr_linear_dim"]
        return 1.0

    def not_finite(self) -> list[str]:
        return [name for name, factors in self.modules.items() if not all(t.isfinite().all() for t in factors.values())]


def split_ranks(factors: Factors) -> list[int]:
    """Of those LoKr factors that are stored as a product of two."""
    return [len(factors[part]) for part in ("lokr_w1_b", "lokr_w2_b") if part in factors]


def write_adapter(folder: Path, adapter: AdapterWeights) -> None:
    """The folder is a temporary one of `atomic_write`."""
    if adapter.not_finite():
        raise RunError("the adapter holds NaN or infinity and was not saved; resume with a lower --lr")
    folder.mkdir(parents=True, exist_ok=True)
    if adapter.is_lokr:
        write_tensors(folder / LOKR_FILE, lycoris_tensors(adapter), adapter_metadata(adapter))
    else:
        write_tensors(folder / LORA_FILE, peft_tensors(adapter), adapter_metadata(adapter))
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


def adapter_metadata(adapter: AdapterWeights) -> dict[str, str]:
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


def find_adapter(path: Path) -> Path:
    """The file of weights that a user means by a file, an adapter's folder or a run's folder."""
    if path.name == LORA_CONFIG and path.is_file():
        path = path.parent
    if path.is_file():
        return path
    if (path / INFO_FILE).is_file():
        run, path = path, advised_save(path, read_history(path))
        if read_json(run / INFO_FILE).get("outcome") == "failed":
            remedy = f"resume it, or name a save's own folder, such as {path}"
            raise InputError(f"the run in {run} failed, so no save is advised; {remedy}")
    for folder in (path, path / "adapter", path / "final", path / "final" / "adapter"):  # as other trainers have them
        for patterns in ([LORA_FILE, LOKR_FILE], ["adapter_model.bin"], ["[!.]*.safetensors"]):
            found = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
            if len(found) > 1:
                raise InputError(f"{folder} holds {listing(file.name for file in found)}; name the file that you mean")
            if found:
                return found[0]
    raise InputError(f"{path} is not an adapter; name a .safetensors file, or the folder that holds one")


def about_of(file: Any, key: str = ABOUT_KEY) -> dict[str, Any]:
    about = dict(json.loads(file.metadata.get(key, "{}")))
    if about.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{file.path} was written by a newer acestep-lora; update this one")
    return about


def read_adapter(location: str | os.PathLike[str]) -> AdapterWeights:
    """Ours, and others' in the same two forms. tools/ has the reader of all other forms."""
    file = SafetensorsFile(find_adapter(Path(os.path.expanduser(location))))
    try:
        about = about_of(file)
        adapter = read_lokr(file, about) if "lokr_config" in file.metadata else read_lora(file, about)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        remedy = "to read other programs' files, copy the project's tools/ folder too"
        raise InputError(f"{file.path} is no plain PEFT or LyCORIS adapter ({error}); {remedy}") from error
    if diverged := adapter.not_finite():
        raise InputError(f"{file.path} holds NaN or infinity in {listing(diverged)}; take an earlier save of its run")
    return adapter


def read_modules(file: SafetensorsFile, key_pattern: str, our_parts: dict[str, str]) -> dict[str, Factors]:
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


def read_lora(file: SafetensorsFile, about: dict[str, Any]) -> AdapterWeights:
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


def read_lokr(file: SafetensorsFile, about: dict[str, Any]) -> AdapterWeights:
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
    """Where a run stands. The schedule and every random draw follow from this, and are not saved."""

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

    def advance(self, songs: int, loss: float | None, epoch_length: int) -> dict[str, Any] | None:
        """Moves past an update, and returns the epoch's number and mean loss if that ends it.

        Without a loss the update was skipped, which uses up the songs but no step.
        """
        if loss is None:
            self.skipped += 1
        else:
            self.step += 1
            self.epoch_loss_sum += loss * songs
            self.epoch_songs += songs
        self.position += songs
        if self.position < epoch_length:
            return None
        mean_loss = self.epoch_loss_sum / self.epoch_songs if self.epoch_songs else None
        self.epoch += 1
        self.position = 0
        self.epoch_loss_sum = 0.0
        self.epoch_songs = 0
        return {"epoch": self.epoch, "loss": mean_loss}

    def is_best(self, val_loss: float) -> bool:
        return self.best_loss is None or val_loss < self.best_loss

    def count_validation(self, val_loss: float, is_saved_as_best: bool) -> None:
        self.validated_step = self.step
        self.validations_since_best += 1
        if is_saved_as_best:
            self.best_loss = val_loss
            self.best_step = self.step
            self.validations_since_best = 0

    def forget_best(self) -> None:
        self.best_loss = None
        self.best_step = 0
        self.validations_since_best = 0


@dataclass
class State:
    """All that changes in a run."""

    weights: dict[str, Tensor]
    average: dict[str, Tensor]  # empty without --ema-decay
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    is_updating: bool = False  # an error that leaves it so has left half an update, which is never saved

    def optimizer_entries(self) -> dict[str, Any]:
        """Each weight's state, and what the optimizer has changed in its groups, such as Prodigy's step size."""
        entries: dict[str, Any] = {}
        for name, weight in self.weights.items():
            entries |= {f"optimizer/{name}/{key}": one for key, one in self.optimizer.state.get(weight, {}).items()}
        for number, group in enumerate(self.optimizer.param_groups):
            for key, value in group.items():
                if key not in ("params", "lr", "initial_lr") and value is not self.optimizer.defaults.get(key):
                    entries[f"optimizer_groups/{number}/{key}"] = value
        return entries

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.average.items()}
        seen = set()
        for key, value in self.optimizer_entries().items():
            if isinstance(value, Tensor):
                # safetensors refuses a tensor that several weights share, such as bitsandbytes' table of values.
                tensors[key] = value.clone() if id(value) in seen else value
                seen.add(id(value))
        return tensors

    def record(self) -> dict[str, Any]:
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
        for name, average in self.average.items():  # a run may begin to average when it is resumed
            average.copy_(checkpoint.tensors.get(f"average/{name}", self.weights[name]))
        checkpoint.tensors.clear()
        if checkpoint.record["scaler"]:
            self.scaler.load_state_dict(checkpoint.record["scaler"])
        if self.weights_checksum() != checkpoint.record["weights_checksum"]:
            raise InputError(f"the weights loaded from {checkpoint.path} are not the saved ones; resume from another")


class Checkpoint(NamedTuple):
    path: Path
    record: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def step(self) -> int:
        return self.record["progress"]["step"]


class DamagedCheckpoint(InputError):
    pass


def record_digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def sealed(record: dict[str, Any], folder: Path) -> bytes:
    """The content of state.json, with the digests by which damage to it or to the files beside it shows."""
    files = {name: file_digest(folder / name) for name in CHECKPOINT_FILES[1:] if (folder / name).exists()}
    record = {"format_version": FORMAT_VERSION, **record, "files": files}
    return json_text(record | {"sha256": record_digest(record)}).encode("utf-8", "backslashreplace")


def read_record(path: Path) -> dict[str, Any]:
    """A checkpoint's state.json, once all its files have been found whole."""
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


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Fills in what the runs of earlier releases did, where their records do not say."""
    settings = {"scheduler_type": "cosine", "shift": 3.0, "loss_weighting": "none", "hint_ratio": 0.0}
    identity = {"hints": {}, "repeats": {}, "repairs_contexts": False} | record["identity"]
    if "held_out" not in identity:  # the seed alone decided
        seed, share = identity["fixed"]["seed"], identity["fixed"]["val_split"]
        names = sorted(name for name in identity["songs"] if not name.startswith("--preserve-dir's "))
        order = np.random.default_rng([seed, 2, 0, 0, 0]).permutation(len(names))
        count = max(1, round(len(names) * share)) if share else 0
        identity["held_out"] = [names[number] for number in order[:count]]
    return {"changed_songs": []} | record | {"settings": settings | record["settings"], "identity": identity}


def differences(old: Settings, new: Settings) -> list[str]:
    return [
        f"{flag(name)} was {old[name]} and is now {new[name]}" for name in new if old.get(name, new[name]) != new[name]
    ]


def changed_songs(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Of two identities: the songs of the same names that hold other values."""
    parts = ("songs", "hints")
    return sorted({name for part in parts for name, crc in now[part].items() if then[part].get(name, crc) != crc})


def check_same_run(resumed: Checkpoint, now: dict[str, Any], allow_changed_songs: bool) -> None:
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
        raise InputError(
            f"{resumed.path} belongs to a different run: {'; '.join(reasons)}. "
            "Resume with its settings (--config run_config.json), or start a new run from it with --init-from."
        )
    if (changed := changed_songs(then, now)) and not allow_changed_songs:
        raise InputError(
            f"since {resumed.path} was saved, these songs changed: {listing(changed)}. If they were only prepared "
            "again, or their captions corrected, add --allow-changed-songs to go on with them."
        )


def inherited(config: TrainConfig, initial: AdapterWeights | None, resumed: Checkpoint | None) -> TrainConfig:
    """The adapter of --init-from gives its shape, and a resumed run keeps what it began with unless it is told."""
    if not resumed:
        return dataclasses.replace(config, **initial.shape) if initial else config
    names = DERIVED if config.epochs else [*DERIVED, "max_steps"]
    config = filled_in(config, **{name: resumed.record["settings"].get(name) for name in names})
    return dataclasses.replace(config, **resumed.record["identity"]["shape"]) if config.init_from else config


def accept_resume(resumed: Checkpoint, record: dict[str, Any], allow_changed_songs: bool) -> list[dict[str, Any]]:
    """The checks that need the loaded model, and a note of all that differs. Returns the record's changed_songs."""
    check_same_run(resumed, record["identity"], allow_changed_songs)
    total_steps = record["total_steps"]
    if resumed.step > total_steps:
        raise InputError(f"{resumed.path} is past this run's {total_steps} updates; raise --epochs or --max-steps")
    say(f"Resuming from {resumed.path}, after step {resumed.step}")
    if (planned_steps := resumed.record["total_steps"]) != total_steps:
        say(f"The schedule changes from {planned_steps} to {total_steps} updates; the rate follows the new one")
    for change in differences(resumed.record["settings"], record["settings"]):
        say(f"Note: {change}")
    changed = changed_songs(resumed.record["identity"], record["identity"])
    if not changed:
        return resumed.record["changed_songs"]
    say(f"Note: going on with other values in {listing(changed)}")
    return [*resumed.record["changed_songs"], {"step": resumed.step, "songs": changed}]


# Reading a run's folder

METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
# All that a run writes beside its checkpoints. Whatever else is in its folder is the user's.
RUN_FILES = [
    *(CONFIG_FILE, INFO_FILE, METRICS_FILE, REPORT_FILE),
    *("samples/base_*.wav", "samples/step_*.wav", "tensorboard/*.acestep_lora"),
    *(f"{folder}/{name}" for folder in ("best", "final") for name in ADAPTER_FILES),
]


def read_history(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without one that a kill cut short."""
    if not (run / METRICS_FILE).exists():
        return []
    history = []
    for line in patiently((run / METRICS_FILE).read_bytes).splitlines():
        with contextlib.suppress(ValueError):
            entry = json.loads(line)
            if isinstance(entry, dict) and isinstance(entry.get("step"), int):
                history.append(entry)
    return history


def step_of(path: Path) -> int:
    """Of a checkpoint or a preview."""
    return int(path.name.split("_")[1])


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(
        (path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)), key=step_of
    )


def is_temporary(checkpoint: Path) -> bool:
    return (checkpoint / TEMPORARY_MARK).exists()


def saved_step(folder: Path) -> int:
    """The step of the adapter in best/ or final/, or 0 if there is none."""
    try:
        return about_of(SafetensorsFile(find_adapter(folder))).get("step", 0)
    except ValueError:
        return 0


def is_harmful(validation: dict[str, Any]) -> bool:
    """Whether the adapter is clearly worse than the base model, with hints too if those were measured."""
    verdicts = []
    for mode in ("", "hinted_") if "hinted_val_loss" in validation else ("",):
        base_loss = validation[f"{mode}base_val_loss"]
        # Two standard errors. A tiny change has a tiny error and a blow-up a huge one, so the margin has limits.
        margin = min(max(2 * validation.get(f"{mode}gain_error", 0), 0.0005 * base_loss), 0.05 * base_loss)
        verdicts.append(validation[f"{mode}val_loss"] > base_loss + margin)
    return all(verdicts)


def advised_save(run: Path, history: list[dict[str, Any]]) -> Path:
    """best/, or final/ where that is the best or nothing was measured. Raises if no save can be advised."""
    steps = {name: step for name in ("final", "best") if (step := saved_step(run / name))}
    if not steps:
        saves = checkpoints_in(run)
        remedy = f"resume it, or name one of its saves, such as {saves[-1]}" if saves else "resume it"
        raise InputError(f"{run} has no final/ or best/, because its run has not finished; {remedy}")
    validations = {line["step"]: line for line in history if "val_loss" in line}
    measured = {name: validations[step] for name, step in steps.items() if step in validations}
    if "best" in steps and "best" not in measured:  # its line is lost, but it was the best
        return run / ("final" if steps["best"] == steps.get("final") else "best")
    name = min(measured, key=lambda name: measured[name]["val_loss"], default="final")
    if measured and is_harmful(measured[name]):
        raise InputError(
            f"every save of {run} is worse than the base model; train again with a lower --lr. "
            f"To use one all the same, name its own folder, such as {run / name}"
        )
    return run / name


def run_around(adapter_file: Path) -> Path | None:
    """The run that saved this adapter, if it still lies where the run put it."""
    file = adapter_file.resolve()
    for folder in (parent for parent in file.parents[1:4] if (parent / INFO_FILE).is_file()):
        place, name, *_ = file.relative_to(folder).parts
        is_its_export = place == "export" and Path(name).stem == read_json(folder / INFO_FILE).get("export")
        if place in ("best", "final", "checkpoints") or is_its_export:
            return folder
    return None


def learned_by(adapter: AdapterWeights, run: Path | None) -> dict[str, Any] | None:
    """The record of its songs, which is in its run's folder. The adapters of earlier releases hold it themselves."""
    return adapter.about.get("learned") or (read_json(run / INFO_FILE).get("learned") if run else None)


def newest_whole(run: Path) -> Checkpoint:
    for path in reversed(checkpoints_in(run)):
        try:
            return read_checkpoint(path)
        except DamagedCheckpoint as error:
            warn(f"passing over a checkpoint: {error}")
    raise InputError(f"no checkpoint in {run} can be resumed; start a new run from one of them with --init-from")


def run_of(checkpoint: Path) -> Path:
    """The checkpoint may be named through `..` or a link, and checkpoints/ may itself be a link."""
    as_named = Path(os.path.abspath(checkpoint)).parent.parent
    return as_named if (as_named / INFO_FILE).exists() else checkpoint.resolve().parent.parent


def history_up_to(run: Path, resumed: Checkpoint) -> list[dict[str, Any]]:
    validated_step = resumed.record["progress"]["validated_step"]
    return [
        line for line in read_history(run) if line["step"] <= (validated_step if "val_loss" in line else resumed.step)
    ]


def later_than(run: Path, step: int) -> list[Path]:
    """The saves and previews that a run made after this step."""
    final = [run / "final"] if saved_step(run / "final") > step else []
    numbered = [*run.glob("samples/step_[0-9]*_*.wav"), *checkpoints_in(run)]
    return final + [path for path in numbered if step_of(path) > step]


def best_still_counts(run: Path, resumed: Checkpoint, record: dict[str, Any]) -> bool:
    """It does while best/ holds the checkpoint's best, and validation has the same songs and draws."""
    best_step = saved_step(run / "best")
    songs = changed_songs(resumed.record["identity"], record["identity"])
    settings = [name for name, old in resumed.record["settings"].items() if record["settings"].get(name, old) != old]
    is_newest = all(step_of(path) <= resumed.step for path in checkpoints_in(run))
    if best_step >= resumed.step and is_newest and not songs and not settings:
        return True  # after a kill best/ may be ahead of the checkpoint, and the same run is about to get there again
    held_out = record["identity"]["held_out"]
    has_other_songs = any(name in held_out or not held_out for name in songs)
    has_other_draws = any(name in settings for name in ("chunk_duration", "timestep_mode", "shift"))
    return best_step == resumed.record["progress"]["best_step"] and not has_other_songs and not has_other_draws


# Writing it


def remove_files(folder: Path, files: list[Path]) -> None:
    """Also removes the folders that this empties, but leaves whatever else the user keeps in them."""
    for file in files:
        # Google Drive counts deleted files against the quota, so the largest is emptied, unless it has another name.
        if file.name == STATE_FILE and file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
            patiently(file.write_bytes, b"")
        remove(file)
        for parent in file.relative_to(folder).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def check_not_held(paths: list[Path]) -> None:
    """So that a file which another program keeps open stops a change before it begins, and never halfway."""
    for path in paths if os.name == "nt" else []:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            patiently(file.open, "r+b").close()
            patiently(os.replace, file, file)


def files_of(checkpoint: Path, names: list[str]) -> list[Path]:
    """Those that exist. A linked checkpoint's files are another run's."""
    return [] if checkpoint.is_symlink() else [checkpoint / name for name in names if (checkpoint / name).exists()]


def whole_of(checkpoint: Path) -> list[Path]:
    """The record is first and the mark last, so that what a kill leaves is neither resumed nor kept for good."""
    return [checkpoint] if checkpoint.is_symlink() else files_of(checkpoint, [*CHECKPOINT_FILES, TEMPORARY_MARK])


class RunFolder:
    """Only the first process changes it, under the folder's lock. Nothing changes before `begin`."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = Path(config.output_dir)
        self.last_checkpoint: Path | None = None
        self.validations: list[dict[str, Any]] = []
        self.unlogged = ""

    def own_files(self) -> list[Path]:
        files = [file for pattern in RUN_FILES for file in self.path.glob(pattern)]
        return files + [file for checkpoint in checkpoints_in(self.path) for file in whole_of(checkpoint)]

    def own_path_of(self, checkpoint: Checkpoint | None) -> Path | None:
        """Its path in this folder, however it was named. None if it is another run's."""
        same = (path for path in checkpoints_in(self.path) if checkpoint and path.samefile(checkpoint.path))
        return next(same, None)

    def starting_point(self) -> Checkpoint | None:
        """The checkpoint to resume, if any. Refuses to start where that would replace a run unasked."""
        wanted = self.config.resume_from
        if wanted == "latest" and checkpoints_in(self.path):
            return newest_whole(self.path)
        resumed = None
        if wanted and wanted != "latest":
            if not Path(wanted).is_dir():
                raise InputError(f"--resume-from {wanted} is not a folder; name a checkpoint, or `latest`")
            resumed = newest_whole(Path(wanted)) if checkpoints_in(Path(wanted)) else read_checkpoint(Path(wanted))
            if self.own_path_of(resumed):
                return resumed
        if wanted == "latest" and not saved_step(self.path / "final"):
            say(f"{self.path} has no checkpoint yet; starting afresh")
        elif self.own_files() and not self.config.overwrite:
            resume = "" if wanted == "latest" else "give --resume-from latest to go on with it, "
            raise InputError(
                f"{self.path} already holds a run; {resume}add --overwrite, or choose another --output-dir"
            )
        first = self.config.init_from
        if first and not resumed and run_around(find_adapter(Path(first))) == self.path.resolve():
            raise InputError(f"a new run here would replace {first}, which --init-from names; choose another folder")
        return resumed

    def begin(self, resumed: Checkpoint | None, record: dict[str, Any], info: dict[str, Any]) -> bool:
        """Makes the folder the history of this run alone, up to its starting point.

        record: what its checkpoints record beside the state. Returns whether best/ still counts.
        """
        self.last_checkpoint = self.own_path_of(resumed)
        resumes_here = self.last_checkpoint is not None
        self.check_space(resumed.step if resumed else 0, info)
        rewritten = [self.path / name for name in (METRICS_FILE, CONFIG_FILE, INFO_FILE)]
        check_not_held(rewritten if resumes_here else self.own_files())
        for leftover in [*self.path.glob(f"*{UNFINISHED}"), *self.path.glob(f"*/*{UNFINISHED}")]:
            with contextlib.suppress(PermissionError):
                remove(leftover)

        origin = run_of(resumed.path) if resumed and not resumes_here else self.path
        history = history_up_to(origin, resumed) if resumed else []
        best_counts = resumed is not None and best_still_counts(origin, resumed, record)
        if resumed and resumes_here:
            self.set_aside(later_than(self.path, resumed.step) + ([] if best_counts else [self.path / "best"]))
        else:
            self.set_aside([] if self.config.overwrite else [self.path / "best"])
            remove_files(self.path, self.own_files())
            if best_counts and saved_step(origin / "best"):
                with atomic_write(self.path / "best") as temporary:
                    shutil.copytree(origin / "best", temporary, copy_function=shutil.copyfile)
                    temporary.chmod(0o755)  # the origin may be read-only
        self.validations = [line for line in history if "val_loss" in line]
        write_text(self.path / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in history))
        # The one-time orders are left out, so that passing this file to --config can never destroy a run.
        one_time = {"overwrite": False, "resume_from": None, "allow_changed_songs": False}
        write_json(self.path / CONFIG_FILE, settings_of(self.config, OPTIONS) | one_time)
        write_json(self.path / INFO_FILE, {"format_version": FORMAT_VERSION, **info})
        return best_counts

    def check_space(self, step: int, info: dict[str, Any]) -> None:
        """By an upper estimate. A checkpoint is written before an older one is pruned."""
        config = self.config
        intervals = filter(None, [info["updates_an_epoch"] * (config.save_every or 0), config.save_every_steps])
        to_come = 1 + sum((info["total_steps"] - step) // interval for interval in intervals)
        weights_bytes = info["parameters"] * (8 if config.ema_decay else 4)
        state_bytes = weights_bytes + info["parameters"] * OPTIMIZER_BYTES[config.optimizer_type]
        states_held = len(list(self.path.glob(f"checkpoints/*/{STATE_FILE}")))
        needed = weights_bytes * (min(to_come, (config.keep_last or to_come) + 1) + 4)  # best/, final/ and export/
        needed += state_bytes * min(to_come, max(1, config.keep_states + 1 - states_held))
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise InputError(
                f"{self.path} has room for {size_text(free)}, but up to {to_come} checkpoints need "
                f"{size_text(needed)}; free some disk space, lower --keep-last or --keep-states, or raise --save-every"
            )
        say(f"Disk: up to {size_text(needed)} for {to_come} checkpoints")

    def set_aside(self, paths: list[Path]) -> None:
        """Keeps in superseded/ what the run would wrongly replace, with the history that it belongs to."""
        paths = [path for path in paths if path.exists()]
        if not paths:
            return
        check_not_held(paths)
        aside = self.path / "superseded" / "1"
        while aside.exists():
            aside = aside.with_name(str(int(aside.name) + 1))
        write_text(aside / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in read_history(self.path)))
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            shutil.move(path, target)  # checkpoints/ may be a link to another disk
        say(f"Kept {listing(path.name for path in paths)}, which this run would replace, in {aside}")

    def check_place(self) -> None:
        if not self.path.is_dir():
            raise RunError(f"{self.path} was renamed, moved or deleted during the run; resume it where it is now")

    def log(self, line: dict[str, Any]) -> None:
        """A line that cannot be written now goes with the next one. The log never costs the run."""
        self.check_place()
        self.validations += [line] if "val_loss" in line else []
        self.unlogged += json.dumps(line) + "\n"
        with contextlib.suppress(OSError):
            self.append_to_log()

    def append_to_log(self) -> None:
        with (self.path / METRICS_FILE).open("ab") as file:
            file.write(self.unlogged.encode())
        self.unlogged = ""

    def save_adapter(self, name: str, adapter: AdapterWeights) -> Path:
        self.check_place()
        with atomic_write(self.path / name) as temporary:
            write_adapter(temporary, adapter)
        return self.path / name

    def save_checkpoint(
        self, state: State, record: dict[str, Any], adapters: Iterable[tuple[str, AdapterWeights]], is_lasting: bool
    ) -> bool:
        """adapters: each with its folder inside the checkpoint. Returns whether this made a new lasting checkpoint."""
        self.check_place()
        try:
            patiently(self.append_to_log)
            patiently(flush_to_disk, self.path / METRICS_FILE)
        except OSError as error:
            warn(f"{METRICS_FILE} is behind ({error}); the next save tries again")
        path = self.path / "checkpoints" / f"step_{state.progress.step:06d}"
        record = state.record() | record
        is_new = path != self.last_checkpoint or is_temporary(path)
        if path != self.last_checkpoint:
            tensors = state.tensors()
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise RunError("the weights or the optimizer hold NaN or infinity and were not saved; lower --lr")
            with atomic_write(path) as temporary:
                for subfolder, adapter in adapters:
                    write_adapter(temporary / subfolder, adapter)
                write_tensors(temporary / STATE_FILE, tensors, {"format": "pt"})
                (temporary / RECORD_FILE).write_bytes(sealed(record, temporary))
                if not is_lasting:
                    (temporary / TEMPORARY_MARK).touch()
        elif read_json(path / RECORD_FILE)["progress"] != record["progress"]:  # its validation has come since
            with atomic_write(path / RECORD_FILE) as temporary:
                temporary.write_bytes(sealed(record, path))
        if is_lasting:
            remove(path / TEMPORARY_MARK)
        self.last_checkpoint = path
        return is_lasting and is_new

    def prune(self) -> None:
        lasting = 0
        for path in reversed(checkpoints_in(self.path)):
            if not whole_of(path):  # it was pruned while another program held its folder
                with contextlib.suppress(OSError):
                    path.rmdir()
                continue
            lasting += not is_temporary(path)
            try:
                is_replaced = is_temporary(path) and path != self.last_checkpoint
                if is_replaced or lasting > (self.config.keep_last or lasting):
                    remove_files(self.path, whole_of(path))
                elif lasting > self.config.keep_states:
                    remove_files(self.path, files_of(path, [RECORD_FILE, STATE_FILE]))
            except OSError as error:
                warn(f"could not prune {path} ({error}); the next save tries again")
