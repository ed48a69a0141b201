"""A safetensors file that is read by offset."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint import SafetensorsFile, StoredTensor
from ..runtime import InputError, retry_if_locked

LARGEST_HEADER_BYTES = 100_000_000
STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorFile(SafetensorsFile):
    """The library maps the whole file, which Windows charges against its page file."""

    def __init__(self, path: Path, unwanted_prefix: str = "") -> None:
        self.path = path
        self.tensors = {}
        self.spans: dict[str, range] = {}  # each tensor's bytes in the file
        try:
            self.read_header(unwanted_prefix)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(error) from error

    def read_header(self, unwanted_prefix: str) -> None:
        file_bytes = self.path.stat().st_size
        with retry_if_locked(lambda: self.path.open("rb")) as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(file_bytes, LARGEST_HEADER_BYTES):
                raise ValueError("it has no header")
            header = json.loads(file.read(header_bytes))
        self.metadata = dict(header.pop("__metadata__", None) or {})
        for key, entry in sorted(header.items()):
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            if not 8 + header_bytes <= start <= end <= file_bytes:
                raise ValueError(f"it ends before {key}")
            name = key.removeprefix(unwanted_prefix)
            self.tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]))
            self.spans[name] = range(start, end)

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        dtype = STORED_DTYPES.get(stored.dtype)
        if dtype is None or math.prod(stored.shape) * dtype.itemsize != len(self.spans[name]):
            raise InputError(f"{self.path}: {name} cannot be read as {stored.dtype} {list(stored.shape)}; get it again")
        tensor = torch.empty(stored.shape, dtype=dtype, device="cpu")
        with retry_if_locked(lambda: self.path.open("rb")) as file:
            file.seek(self.spans[name].start)
            bytes_read = file.readinto(tensor.flatten().view(torch.uint8).numpy().data)
        if bytes_read != tensor.nbytes:
            raise InputError(f"{self.path} was cut short while it was being read; get it again")
        return tensor

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self.tensors)

    def read_all(self) -> dict[str, Tensor]:
        return dict(self.items())
