"""The top-level files, copied alone to an empty folder, are a whole trainer."""

import importlib
import shlex
import shutil
import signal
import sys

import pytest
import torch

from helpers import (
    FOREIGN,
    ROOT,
    Command,
    Foreign,
    adapter_vector,
    decoder_inputs,
    distance,
    metrics,
    output_of,
    posix_only,
    snapshot,
    stop_after,
)

CTRL_C_AT_STEP_6 = """
import signal, tqdm
tqdm.tqdm.update = lambda bar, n=1, calls=[]: calls.append(n) or len(calls) == 6 and signal.raise_signal(signal.SIGINT)
"""


def copy_of_the_trainer(folder, *more):
    folder.mkdir()
    for file in ROOT.glob("*.py"):
        if file.name != "__init__.py":  # they work without it too
            shutil.copy(file, folder)
    for name in more:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A copy as a library, with these folders of the project beside it."""

    def make(*more):
        copy_of_the_trainer(tmp_path / "copied", *more)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("copied.acestep_lora")

    yield make
    for name in [name for name in sys.modules if name.partition(".")[0] == "copied"]:
        del sys.modules[name]


@pytest.fixture
def plain(imported):
    return imported()


@pytest.fixture
def fit_plainly(plain, configure):
    def run(name="plain", *decoder, listeners=(), **changes):
        return plain.train(plain.TrainConfig(**vars(configure(name, **changes))), *decoder, listeners=listeners)

    return run


@posix_only
def test_as_a_script_it_trains_validates_stops_and_resumes(flags, tmp_path):
    script = copy_of_the_trainer(tmp_path / "alone") / "acestep_lora.py"
    words = [*flags, "--epochs", 20, "--val-split", 0.2, "--val-every", 4]
    command = Command(words, tmp_path / "log", setup=CTRL_C_AT_STEP_6, script=script)
    assert command.status() == 128 + signal.SIGINT and "step 4: held-out loss" in command.output, command.output
    _, printed_script, *resuming = shlex.split(command.output.splitlines()[-1])
    assert printed_script == str(script)
    assert Command(resuming, tmp_path / "resumed", script=script).status() == 0
    assert Command([*words, "--output-dir", tmp_path / "unbroken"], tmp_path / "log", script=script).status() == 0
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "unbroken", "step")
    assert all(
        snapshot(tmp_path / "run" / name) == snapshot(tmp_path / "unbroken" / name) for name in ("best", "final")
    )
    assert not (tmp_path / "run/report.html").exists()


KINDS = [
    {},
    {"adapter_type": "dora"},
    {"adapter_type": "lokr"},
    {"adapter_type": "lokr", "lokr_weight_decompose": True},
]


@pytest.mark.official_versions
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_plain_engine_learns_what_the_fast_one_does(plain, fit, fit_plainly, model, songs, tmp_path, kind):
    settings = kind | {"dropout": 0, "batch_size": 2, "val_split": 0.2, "ema_decay": 0.9, "preserve_dir": songs}
    fit(**settings)
    fit_plainly(**settings)
    ours, fast = tmp_path / "plain/final", tmp_path / "run/final"
    assert distance(adapter_vector(ours), adapter_vector(fast)) < 1e-4
    for key in ("loss", "val_loss"):
        losses, expected = ([line[key] for line in metrics(tmp_path / name, key)] for name in ("plain", "run"))
        assert losses == pytest.approx(expected, rel=1e-5)

    decoder = plain.load_adapter(plain.load_decoder(model), fast, 0.7)
    assert distance(decoder(**decoder_inputs())[0], output_of(model, fast, 0.7)) < 1e-5
    started = fit_plainly("started", init_from=fast, lr=1e-9, max_steps=1).adapter_path
    assert distance(output_of(model, started), output_of(model, fast)) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_it_resumes_exactly_with_dropout(fit_plainly, tmp_path, kind, precision):
    settings = {"adapter_type": kind, "precision": precision, "max_steps": 3}
    fit_plainly("unbroken", **settings)
    fit_plainly(listeners=[stop_after(1)], gradient_checkpointing=False, **settings)
    fit_plainly(resume_from="latest", **settings)
    assert snapshot(tmp_path / "plain/final") == snapshot(tmp_path / "unbroken/final")


def test_the_adapted_layers_are_pefts_own_and_a_callers_decoder_comes_back(fit_plainly):
    decoder = Foreign()
    kinds = set()
    fit_plainly("plain", decoder, listeners=[lambda event: kinds.add(type(decoder.q_proj).__module__)], **FOREIGN)
    assert kinds == {"peft.tuners.lora.layer"} and type(decoder.q_proj) is torch.nn.Linear


@pytest.mark.official_versions
@pytest.mark.parametrize("kind", ["lora", "lokr", "lokr_dora"])
def test_it_starts_from_an_official_adapter(plain, fit_plainly, reference, kind):
    model, adapter = reference / "checkpoints/acestep-v15-turbo", reference / "official_adapters" / kind
    decoder = plain.load_adapter(plain.load_decoder(model), adapter)
    assert distance(decoder(**decoder_inputs())[0], output_of(model, adapter)) < 1e-5
    result = fit_plainly(model=model, tensor_dir=reference / "tensors", init_from=adapter, lr=1e-9, max_steps=1)
    assert distance(output_of(model, result.adapter_path), output_of(model, adapter)) < 1e-5


@pytest.mark.parametrize(
    ("change", "folder"),
    [({"quantize": "int8"}, "speed/"), ({"compile": True}, "speed/"), ({"offload_layers": 1}, "speed/")]
    + [({"tensorboard": True}, "tools/"), ({"sample_every": 1}, "tools/")],
)
def test_a_setting_that_it_cannot_honour_names_the_folder_that_it_needs(plain, fit_plainly, tmp_path, change, folder):
    with pytest.raises(plain.InputError, match=f"needs the project's {folder}"):
        fit_plainly(**change)
    assert not (tmp_path / "plain").exists()


def test_other_programs_files_name_the_folder_that_reads_them(plain, fit, model):
    with pytest.raises(plain.InputError, match="tools/"):
        plain.load_decoder(model / "model.safetensors")
    folder = fit(max_steps=1).adapter_path
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace("{", '{"use_rslora": true,', 1))
    with pytest.raises(plain.InputError, match="use_rslora.*tools/"):
        plain.load_adapter(plain.load_decoder(model), folder)


def test_with_speed_alone_it_is_the_fast_trainer(imported, configure, fit, tmp_path):
    copy = imported("speed")
    copy.train(copy.TrainConfig(**vars(configure("copy", quantize="int8"))))
    assert snapshot(tmp_path / "copy/final") == snapshot(fit(quantize="int8").adapter_path)


def test_with_tools_alone_it_reports_and_samples(imported, audio_install, flags, model, tmp_path):
    copy = imported("tools")
    assert copy.main([str(word) for word in flags]) == 0 and (tmp_path / "run/report.html").exists()
    words = ["sample", "--adapter", tmp_path / "run", "--caption", "calm", "--duration", 1, "--model", model]
    assert copy.main([str(word) for word in (*words, "--output", tmp_path / "a.wav", "--device", "cpu")]) == 0


@pytest.mark.parametrize("order", [{"overwrite": True}, {"resume_from": "latest"}], ids=["overwritten", "extended"])
def test_an_earlier_export_and_report_never_pass_for_its_run(fit, fit_plainly, tmp_path, capsys, order):
    run = tmp_path / "run"
    fit(max_steps=1)
    exported = snapshot(run / "export")
    fit_plainly("run", max_steps=2, **order)
    assert not (run / "export").exists() and not (run / "report.html").exists()
    assert f"The adapter is {run / 'final'}" in capsys.readouterr().out
    assert "overwrite" in order or snapshot(run / "superseded/1/export") == exported
