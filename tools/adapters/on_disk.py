"""Adapters that are read and written one module at a time, so that memory does not grow with the size of a mix."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from ...checkpoint import (
    CONVOLUTION,
    LORA_CONFIG,
    LORA_FILE,
    AdapterWeights,
    Factors,
    peft_config,
    peft_tensors,
    safetensors_header,
    safetensors_metadata,
    write_json,
    write_tensors,
)
from ..tensor_file import TensorFile
from .foreign import KERNEL_SIZE


class StoredModules(Mapping[str, Factors]):
    """Reads a module's factors each time that they are asked for."""

    def __init__(self, path: Path) -> None:
        self.file = TensorFile(path)
        parts = defaultdict(list)
        for key in self.file.tensors:
            module, part = key.split("/")
            parts[module].append(part)
        self.parts = dict(parts)

    def __getitem__(self, module: str) -> Factors:
        return {part: self.file.read(f"{module}/{part}") for part in self.parts[module]}

    def __contains__(self, module: object) -> bool:
        return module in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def moved_to_disk(adapter: AdapterWeights, path: Path) -> AdapterWeights:
    """The same adapter, for reading only, with its factors in a scratch file."""
    tensors = {f"{name}/{part}": one for name, factors in adapter.modules.items() for part, one in factors.items()}
    write_tensors(path, tensors, {})
    return dataclasses.replace(adapter, modules=cast(dict[str, Factors], StoredModules(path)))


def empty_factors(module: str, shape: tuple[int, int], rank: int) -> Factors:
    """Without values, in the shapes that PEFT gives them."""
    rows, columns = shape
    with torch.device("meta"):
        if module == CONVOLUTION:
            down = torch.empty(rank, columns // KERNEL_SIZE, KERNEL_SIZE)
            return {"lora_A": down, "lora_B": torch.empty(rows, rank, 1)}
        return {"lora_A": torch.empty(rank, columns), "lora_B": torch.empty(rows, rank)}


def reserve(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> TensorFile:
    """A safetensors file with room for these fp32 tensors. The library writes only what is in memory all at once."""
    with path.open("wb") as file:
        file.write(safetensors_header(tensors, metadata))
        file.truncate(file.tell() + sum(tensor.nbytes for tensor in tensors.values()))
    return TensorFile(path)


def write_lora(
    folder: Path, adapter: AdapterWeights, shapes: dict[str, tuple[int, int]], modules: Iterable[tuple[str, Factors]]
) -> None:
    """As `write_adapter`, for a LoRA whose modules are still to come. shapes: that of each one's change."""
    empty = {module: empty_factors(module, shape, adapter.shape["rank"]) for module, shape in shapes.items()}
    outline = dataclasses.replace(adapter, modules=empty)
    folder.mkdir()
    write_json(folder / LORA_CONFIG, peft_config(outline))
    places = reserve(folder / LORA_FILE, peft_tensors(outline), safetensors_metadata(outline)).spans
    with (folder / LORA_FILE).open("r+b") as file:
        for module, factors in modules:
            for key, tensor in peft_tensors(AdapterWeights(adapter.shape, {module: factors})).items():
                file.seek(places[key].start)
                file.write(tensor.contiguous().numpy().data)
