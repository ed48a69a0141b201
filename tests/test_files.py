"""Reading tensors, whole writes and locks."""

import os
import re

import filelock
import pytest
import torch
from safetensors.torch import load_file, save, save_file

from acestep_lora import InputError
from acestep_lora.checkpoint import write_tensors, write_text
from acestep_lora.run_folder import locked
from acestep_lora.tools.readers import is_being_read
from acestep_lora.tools.tensor_file import STORED_DTYPES, TensorFile
from helpers import Command, checkpoint_steps, metrics

pytestmark = pytest.mark.operating_system


def test_a_rename_waits_for_a_file_that_windows_holds(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def held(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    write_text(tmp_path / "a.txt", "é")
    assert (tmp_path / "a.txt").read_bytes() == "é".encode() and not refusals


def test_tensors_are_read_by_offset_as_the_library_reads_them(tmp_path):
    tensors = {name: (9 * torch.rand(3, 2)).to(dtype) for name, dtype in STORED_DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "a.safetensors", {"note": "é"})
    file = TensorFile(tmp_path / "a.safetensors")
    assert file.metadata == {"note": "é"}
    torch.testing.assert_close(file.read_all(), tensors, rtol=0, atol=0)
    whole = file.path.read_bytes()
    for length in (0, 5, 20, len(whole) - 1):
        file.path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="a.safetensors is not a whole safetensors file"):
            TensorFile(file.path)


def test_tensors_are_written_as_the_library_writes_them(tmp_path):
    path = tmp_path / "a.safetensors"
    tensors = {name: (9 * torch.rand(3, 1)).to(dtype) for name, dtype in STORED_DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "turned": torch.rand(2, 3).T}
    tensors |= {"column": torch.rand(1, 3)[:, 1]}
    write_tensors(path, tensors, {})
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    weights = {"b": torch.rand(3), "é": torch.rand(2, 2), "a": torch.rand(3).half()}
    write_tensors(tmp_path / "b.safetensors", weights, {"note": "é"})
    assert (tmp_path / "b.safetensors").read_bytes() == save(weights, {"note": "é"})


def test_a_running_folder_is_locked_and_a_killed_one_is_not(cli, flags, songs, tmp_path):
    words = [*flags, "--save-every-steps", 1, "--resume-from", "latest"]
    command = Command([*words, "--epochs", 100000, "--keep-last", 2], tmp_path / "log")
    command.wait_for("Saved")
    refused = cli(*words)
    assert refused.status == 2 and "another run is using" in refused.err and is_being_read(songs)
    command.process.kill()
    command.status()
    assert not is_being_read(songs)
    steps = max(checkpoint_steps(tmp_path / "run")) + 2
    assert cli(*words, "--max-steps", steps).status == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, steps + 1))


def test_a_lock_file_that_outlived_a_kill_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # as on a drive without flock
    (tmp_path / ".lock").touch()
    with pytest.raises(InputError, match=f"delete {re.escape(str(tmp_path / '.lock'))}"), locked(tmp_path):
        pass
