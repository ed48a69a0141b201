import hashlib
import json
import math
import multiprocessing
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import Trainer, load_adapter, load_decoder
from acestep_lora.acestep_lora import flow_loss
from acestep_lora.decoder import empty_decoder
from acestep_lora.run_folder import find_adapter
from acestep_lora.settings import Facts, TrainConfig, resolve
from acestep_lora.tools.models import fill, find_model
from acestep_lora.tools.synthetic import SMALL

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "acestep_lora.py"
TINY = SMALL | {"num_hidden_layers": 2}
TINY_XL = TINY | {"hidden_size": 80, "num_attention_heads": 8, "encoder_hidden_size": 64, "is_turbo": False}
TINY_XL |= {"encoder_num_attention_heads": 4, "encoder_intermediate_size": 96}
SONG_FRAMES = [30, 41, 30, 56, 23]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def python(*words, cwd=None, env=None, executable=sys.executable):
    command = [str(word) for word in (executable, *words)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True)
    return Outcome(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def distance(actual, expected):
    """The relative L2 error."""
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def decoder_inputs(frames=37, rows=9, songs=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    t = torch.rand(songs, generator=generator)
    return {
        "hidden_states": torch.randn(songs, frames, 64, generator=generator),
        "timestep": t,
        "timestep_r": t,
        "attention_mask": None,
        "encoder_hidden_states": torch.randn(songs, rows, 64, generator=generator),
        "encoder_attention_mask": None,
        "context_latents": torch.randn(songs, frames, 128, generator=generator),
    }


def reference_inputs(expected, case):
    names = ("hidden_states", "timestep", "encoder_hidden_states", "context_latents")
    inputs = {name: expected[f"decoder.{case}.{name}"].float() for name in names}
    return inputs | {"timestep_r": inputs["timestep"]}


def output_of(model, adapter=None, strength=1.0):
    decoder = load_decoder(model)
    return (load_adapter(decoder, adapter, strength) if adapter else decoder)(**decoder_inputs())[0]


def adapter_vector(folder):
    tensors = load_file(find_adapter(Path(folder)))
    return torch.cat([tensors[key].flatten() for key in sorted(tensors) if not key.endswith("alpha")])


def same_adapter(first, second):
    return torch.equal(adapter_vector(first), adapter_vector(second))


def metrics(run, key="loss"):
    """The lines that have this key, without their wall time."""
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "seconds"} for line in lines if key in line]


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def checkpoint_steps(run):
    return sorted(int(path.name.removeprefix("step_")) for path in run.glob("checkpoints/step_*"))


def stop_after(step):
    return lambda event: event["event"] == "step" and event["step"] == step


def edit_song(path, **changes):
    """A change is a new value, a function of the old one, or ... to remove the key."""
    song = torch.load(path)
    song |= {key: change(song[key]) if callable(change) else change for key, change in changes.items()}
    torch.save({key: value for key, value in song.items() if value is not ...}, path)


def tone(seconds=0.6, rate=48000, hertz=(440, 660), level=0.3):
    """[channels, samples], with a pitch for each channel."""
    return (level * np.sin(2 * np.pi * np.outer(hertz, np.arange(int(seconds * rate))) / rate)).astype(np.float32)


def write_audio(path, samples=None, rate=48000):
    import av

    samples = tone(rate=rate) if samples is None else samples
    codecs = {".wav": "pcm_f32le", ".flac": "flac", ".mp3": "libmp3lame", ".m4a": "aac", ".aac": "aac"}
    containers = {".m4a": "ipod", ".aac": "adts"}
    suffix, layout = path.suffix.lower(), {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", format=containers.get(suffix, suffix[1:])) as container:
        stream = container.add_stream(codecs.get(suffix, "libopus"), rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def expected_rate(step, total, warmup_steps, kind="cosine"):
    warmup = min(warmup_steps, max(1, total // 10))
    if step < warmup:
        return 0.1 + 0.9 * step / warmup
    done = (step - warmup) / (total - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[kind]
    return 0.01 + 0.99 * left


def plain_loss(decoder, example):
    t = torch.tensor([example.t])
    velocity = decoder(
        hidden_states=(t * example.noise + (1 - t) * example.clean)[None],
        timestep=t,
        timestep_r=t,
        encoder_hidden_states=example.condition[None],
        context_latents=example.context[None],
    )[0][0]
    return (velocity - (example.noise - example.clean)).square().mean()


class Foreign(torch.nn.Module):
    """Has the official signature and, like the official decoder, ignores its masks."""

    def __init__(self, is_turbo=True):
        super().__init__()
        self.config = SimpleNamespace(is_turbo=is_turbo)
        self.q_proj, self.k_proj = torch.nn.Linear(192, 64), torch.nn.Linear(64, 64)
        self.calls, self.switches = [], []

    def forward(
        self,
        hidden_states,
        timestep,
        timestep_r,
        attention_mask,
        encoder_hidden_states,
        encoder_attention_mask,
        context_latents,
    ):
        assert len(hidden_states) == 1 and attention_mask.all() and encoder_attention_mask.all()
        assert torch.equal(timestep, timestep_r)
        self.calls.append(encoder_hidden_states)
        x = self.q_proj(torch.cat([context_latents, hidden_states], -1))
        return x + self.k_proj(encoder_hidden_states).mean(1, keepdim=True), None

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs=None):
        self.switches.append(gradient_checkpointing_kwargs)

    def gradient_checkpointing_disable(self):
        self.switches.append("off")


FOREIGN = {"target_modules": ["q_proj", "k_proj"], "model": "never looked up"}


posix_only = pytest.mark.skipif(os.name == "nt", reason="needs the signals, links or renames of POSIX")


class Page(HTMLParser):
    def __init__(self, run, name="report.html"):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed((run / name).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") and value != "data:,"]

    def handle_endtag(self, tag):
        self.text += "\n" * (tag == "td")

    def handle_data(self, data):
        self.text += data


def assert_alike(fast, plain, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = fast(*inputs), plain(*inputs)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, weights) for out in outputs), atol=1e-4, rtol=1e-4)


def output_and_gradient(forward, inputs):
    x = inputs["hidden_states"].clone().requires_grad_()
    output = forward(inputs | {"hidden_states": x})
    return output, torch.autograd.grad(output.square().sum() / 2, x)[0]


def plain_decoder(model, dtype=torch.float32):
    """Without the fast kernels that load_decoder gives it."""
    source = find_model(str(model))
    decoder = empty_decoder(source.config)
    fill(decoder, source, "decoder.", torch.device("cpu"), dtype)
    return decoder


def run_as_script(words, env, log, setup, script):
    os.environ.update(env)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    exec(setup, {})
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


class Command:
    """The command in a process of its own. It is forked from a server that has done the slow imports once."""

    def __init__(self, words, log, env=None, setup="", script=SCRIPT):
        self.log = log
        log.write_bytes(b"")
        context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        if os.name != "nt":
            context.set_forkserver_preload(["peft", "lycoris", "torch._dynamo", "pytest"])
        env = {name: str(value) for name, value in (env or {}).items()}
        arguments = ([str(word) for word in words], env, log, setup, script)
        self.process = context.Process(target=run_as_script, args=arguments, daemon=True)
        self.process.start()

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def wait_for(self, text):
        while text not in self.output:
            assert self.process.is_alive() or text in self.output, self.output
            time.sleep(0.01)
        return self

    def send(self, number):
        os.kill(self.process.pid, number)

    def status(self):
        self.process.join()
        return self.process.exitcode


def first_update(data, epoch=0):
    """The examples of an epoch's first update."""
    return data.training_examples(data.shuffled_items(epoch)[: data.songs_per_update], epoch, 0)


def resolved(**settings):
    """Settings with every default, as for a turbo model."""
    return resolve(TrainConfig(**settings), Facts(precision=settings.get("precision", "fp32")))


def printed_commands(text):
    """The words after the program's name of each command in this text, as a POSIX shell reads them."""
    lines = [line for line in text.splitlines() if re.match(r"\S*python\S* \S*acestep_lora\.py ", line)]
    return [shlex.split(line)[2:] for line in lines]


def one_line(text):
    return " ".join(text.split())


def ctrl_c_after(monkeypatch, step):
    """Presses Ctrl-C once, during the update that makes this step."""
    train_step = Trainer.train_step
    presses = [signal.SIGINT]

    def interrupted(trainer):
        result = train_step(trainer)
        if result.step == step and presses:
            signal.raise_signal(presses.pop())
        return result

    monkeypatch.setattr(Trainer, "train_step", interrupted)


def turning_bad(after_step):
    """A listener, and a loss that is climbed instead of descended from that step on."""
    steps = [0]
    return {
        "listeners": [lambda event: steps.append(event["step"])],
        "loss": lambda *arguments: flow_loss(*arguments) * (1 if steps[-1] < after_step else -1),
    }
