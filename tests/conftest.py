import gc
import os
from pathlib import Path

# No test may reach the network. Those of downloading point the client at a server on loopback.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
for name in ("ACESTEP_CHECKPOINTS_DIR", "ACESTEP_PROJECT_ROOT"):
    os.environ.pop(name, None)


import signal

import pytest
import torch

import acestep_lora
from acestep_lora import TrainConfig, Trainer, load_decoder, train
from acestep_lora.tools.synthetic import write_audio_models, write_model, write_songs
from helpers import SONG_FRAMES, TINY, TINY_XL, Outcome, decoder_inputs, distance, output_of

if not torch.cuda.is_available():  # so that a card which this torch cannot use stops no test
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
torch.set_num_threads(1)
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def cheap_collections():
    """The imported libraries hold a great many objects, which every full collection would otherwise visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """A checkpoints folder with a model shaped like 2B and one shaped like XL."""
    folder = tmp_path_factory.mktemp("checkpoints")
    write_model(folder / "acestep-v15-turbo", TINY)
    write_model(folder / "acestep-v15-xl-base", TINY_XL, shards=3)
    return folder


@pytest.fixture(scope="session")
def audio_install(install):
    for package in ("diffusers", "av"):
        pytest.importorskip(package)
    write_audio_models(install)
    return install


@pytest.fixture(scope="session")
def model(install):
    return install / "acestep-v15-turbo"


@pytest.fixture(scope="session")
def xl_model(install):
    return install / "acestep-v15-xl-base"


@pytest.fixture(scope="session")
def reference():
    if not os.environ.get("ACESTEP_REFERENCE_DIR"):
        pytest.skip("ACESTEP_REFERENCE_DIR does not name the folder with the official implementation's outputs")
    return Path(os.environ["ACESTEP_REFERENCE_DIR"]).absolute()


@pytest.fixture
def songs(tmp_path):
    return write_songs(tmp_path / "songs", SONG_FRAMES, 64)


@pytest.fixture
def configure(model, songs, tmp_path):
    """Settings for a short run, in a folder of the given name."""

    def make(name="run", **changes):
        settings = {"tensor_dir": songs, "model": model, "output_dir": tmp_path / name, "device": "cpu"}
        settings |= {"precision": "fp32", "rank": 4, "alpha": 12, "lokr_linear_dim": 2, "lokr_linear_alpha": 3}
        settings |= {"verbose": True}
        return TrainConfig(**settings | {"lr": 1e-2, "epochs": 2, "gradient_accumulation": 2} | changes)

    return make


@pytest.fixture
def fit(configure):
    return lambda name="run", **changes: train(configure(name, **changes))


@pytest.fixture
def flags(model, songs, tmp_path):
    words = ["--tensor-dir", songs, "--model", model, "--output-dir", tmp_path / "run", "--device", "cpu"]
    return [*words, "--precision", "fp32", "--rank", 4, "--epochs", 1, "--verbose"]


@pytest.fixture
def cli(capsys):
    """The command line, in this process."""

    def run(*words):
        capsys.readouterr()
        return Outcome(acestep_lora.main([str(word) for word in words]), *capsys.readouterr())

    return run


@pytest.fixture
def trained(configure, model):
    """An adapter's folder, and the output that the decoder gave with it at the end of training."""

    def run(**changes):
        decoder, outputs = load_decoder(model), []

        def look(event):
            if event["event"] == "end":
                outputs.append(decoder.eval()(**decoder_inputs())[0].detach())

        folder = train(configure(**changes), decoder, listeners=[look]).adapter_path
        assert distance(outputs[0], output_of(model)) > 5e-3
        return folder, outputs[0]

    return run


@pytest.fixture
def prepared(cli, install, tmp_path):
    def run(*words, source="audio", into="tensors"):
        return cli(
            "prepare",
            tmp_path / source,
            "--tensor-dir",
            tmp_path / into,
            "--checkpoint-dir",
            install,
            "--device",
            "cpu",
            *words,
        )

    return run


@pytest.fixture
def inside(configure):
    """Sets a run up, and calls a function with its trainer in place of the loop."""

    def run(function, **changes):
        with Trainer(configure("inside", overwrite=True, **changes)) as trainer:
            return function(trainer)

    return run


@pytest.fixture
def dataset(inside):
    return lambda **changes: inside(lambda run: run.data, **changes)
