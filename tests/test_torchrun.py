"""Many processes, on the CPU and over loopback."""

import contextlib
import json
import re
import signal
import socket
import sys

import psutil
import pytest
import torch.distributed as dist

from acestep_lora import train
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    SCRIPT,
    Command,
    adapter_vector,
    checkpoint_steps,
    distance,
    edit_song,
    metrics,
    posix_only,
    python,
    same_adapter,
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def two_processes(words, tmp_path, name, second_only=()):
    """The second has a folder of its own, as on another machine."""
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | LOOPBACK
    for log in tmp_path.glob("log_*"):
        log.unlink()
    first = [*words, "--output-dir", tmp_path / name]
    second = [*words, "--output-dir", tmp_path / "unused", *second_only]
    return [Command(one, tmp_path / f"log_{rank}", env | {"RANK": rank}) for rank, one in enumerate([first, second])]


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_two_processes_with_accumulation_2_equal_one_with_4(cli, flags, songs, tmp_path, kind):
    write_songs(songs, [30, 41, 30, 56, 23, 19], 64)  # five to train on, so that one process gets none at the end
    words = [*flags, "--adapter-type", kind, "--epochs", 3, "--lr", 0.01, "--val-split", 0.1, "--ema-decay", 0.9]
    words += ["--noise-draws", 2, "--chunk-duration", 1, "--preserve-dir", songs, "--target-modules", "q_proj"]
    if kind == "lora":
        torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
        status, out, err = python(*torchrun.split(), SCRIPT, *words, "--gradient-accumulation", 2, env=LOOPBACK)
        assert status == 0 and out.count("Done after") == 1, err
    else:
        processes = two_processes([*words, "--gradient-accumulation", 2, "--offload-layers", 2], tmp_path, "run")
        assert [process.status() for process in processes] == [0, 0]
    cli(*words, "--output-dir", tmp_path / "alone")
    assert distance(adapter_vector(tmp_path / "run"), adapter_vector(tmp_path / "alone")) < 1e-4
    for key in ("loss", "val_loss"):
        ours, alone = ([line[key] for line in metrics(tmp_path / name, key)] for name in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-4) and ours


@posix_only
def test_processes_agree_on_skips_and_stops_and_resume_exactly(flags, songs, tmp_path):
    edit_song(songs / "song_0001.pt", target_latents=lambda old: old * 1e30)
    words = [*flags, "--epochs", 15, "--gradient-accumulation", 1, "--resume-from", "latest"]
    first, second = two_processes(words, tmp_path, "run")
    first.wait_for("step 1/")
    second.send(signal.SIGTERM)
    assert (first.status(), second.status()) == (143, 143) and not (tmp_path / "run/final").exists()
    for name in ("run", "unbroken"):
        first, second = two_processes(words, tmp_path, name)
        assert (first.status(), second.status()) == (0, 0) and "not finite for song_0001.pt" in first.output
    assert same_adapter(tmp_path / "run", tmp_path / "unbroken") and not (tmp_path / "unused").exists()
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
    last = tmp_path / f"run/checkpoints/step_{checkpoint_steps(tmp_path / 'run')[-1]:06d}/state.json"
    assert json.loads(last.read_text())["progress"]["skipped"] == 15


def status_unless_it_hangs(command):
    """Only the time in which it sleeps counts. A process that waits for a busy CPU does not sleep."""
    times_asleep = 0
    while command.process.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            times_asleep += psutil.Process(command.process.pid).status() == psutil.STATUS_SLEEPING
        if times_asleep > 600:
            command.process.kill()
            pytest.fail(f"the process hangs after this output:\n{command.output}")
        command.process.join(0.1)
    return command.process.exitcode


def test_when_the_first_process_is_killed_the_others_end_and_name_no_checkpoint(flags, tmp_path):
    first, second = two_processes([*flags, "--epochs", 100000, "--keep-last", 1], tmp_path, "run")
    first.wait_for("step 1/").process.kill()
    assert status_unless_it_hangs(second) == 1
    # Only the first process knows what was saved, so the error that ends this one comes without a note about that.
    assert re.match(r"[\w.]*(Error|error): ", second.output.splitlines()[-1].removeprefix("[rank1]: "))


def test_processes_in_different_precisions_are_refused(flags, tmp_path):
    processes = two_processes(flags, tmp_path, "run", second_only=["--precision", "bf16"])
    assert [process.status() for process in processes] == [2, 2]
    assert "the processes differ in precision;" in processes[0].output


@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_trains_alone_joins_no_group(configure, fit, tmp_path, monkeypatch, rank):
    settings = {"val_split": 0.2, "epochs": 1}
    fit("single", **settings)
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(dist, "init_process_group", lambda *arguments, **options: pytest.fail("it joined a group"))
    assert train(configure(**settings), alone=True).finished
    assert same_adapter(tmp_path / "run/final", tmp_path / "single/final")
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "single", "step")
    with pytest.raises(pytest.fail.Exception, match="it joined a group"):
        fit("together")
