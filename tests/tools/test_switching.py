import json
import shlex

import pytest
import torch

from acestep_lora import InputError, TrainConfig
from acestep_lora.tools.audio import SAMPLE_RATE
from acestep_lora.tools.commands import parse_line
from acestep_lora.tools.describe.stages import Drafting
from acestep_lora.tools.sound.wav import write_wav


def config_of(text):
    return parse_line(shlex.split(text))


@pytest.fixture
def preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **settings: (tmp_path / "preset.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "fixed --checkpoint-dir c --model-variant sft --dataset-dir x --output-dir o --learning-rate 2e-4 -r 8",
            {"checkpoint_dir": "c", "model": "sft", "output_dir": "o", "lr": 2e-4, "rank": 8},
        ),
        ("--plain --yes vanilla --dataset-dir x --num-workers 0 --no-pin-memory --bias none", {}),
        ("fixed --dataset-dir x --shift 1.0 --num-inference-steps 50 --sample-every-n-epochs 0", {}),
        ("fixed --dataset-dir x --scheduler-type constant_with_warmup", {"scheduler_type": "constant"}),
        (
            "train -M base -d x -o 'my run' -c c -e 5 -b 2 -g 3 -l 3e-4 -s 1 -R 2 --adapter dora --no-target-mlp -y",
            {"model": "base", "output_dir": "my run", "checkpoint_dir": "c", "epochs": 5, "batch_size": 2}
            | {
                "gradient_accumulation": 3,
                "lr": 3e-4,
                "seed": 1,
                "dataset_repeats": 2,
                "adapter_type": "dora",
                "target_mlp": False,
            },
        ),
        ("train -d x --target-modules q_proj v_proj --lokr-factor -1", {"target_modules": ["q_proj", "v_proj"]}),
        ("train -d x --epochs 3 -e 4 --max-steps 0 --early-stop-patience 0 --save-best-after 200", {"epochs": 4}),
        ("train -d x --loss-weighting min_snr --snr-gamma 3", {"loss_weighting": "min_snr", "snr_gamma": 3}),
        (
            "train -d x --timestep-mode discrete --shift 2 --num-inference-steps 8",
            {"timestep_mode": "discrete", "shift": 2},
        ),
        ("train -d x --crop-mode full --chunk-duration 60 --max-latent-length 750", {}),
        ("--tensor-dir x --max-latent-length 1501", {"chunk_duration": 60.04}),
        ("train -d x --max-latent-length 750 --chunk-duration 0", {"chunk_duration": 30}),
        ("train -d x --max-latent-length 0 --chunk-duration 60", {"chunk_duration": 60}),
        ("train -d x --crop-mode latent --max-latent-length 750 --chunk-duration 60", {"chunk_duration": 30}),
        ("train -d x --crop-mode seconds --max-latent-length 750 --chunk-duration 60", {"chunk_duration": 60}),
        ("train -d x -n first", {}),
        (
            "train -d x --target-modules o_proj up_proj --self-target-modules q_proj v_proj",
            {"target_modules": ["self_attn.q_proj", "self_attn.v_proj", "cross_attn.o_proj", "up_proj"]},
        ),
        ("--dataset-dir x --adapter lokr", {"adapter_type": "lokr"}),
        ("-d x --audio-dir a --no-preprocess", {}),
    ],
)
def test_their_lines_give_our_settings(theirs, ours):
    assert config_of(theirs) == TrainConfig(tensor_dir="x", **ours)


def test_a_line_of_ours_keeps_its_shift_beside_eight_inference_steps(preset):
    assert config_of("--tensor-dir x --shift 2 --num-inference-steps 8").shift == 2
    preset(shift=2, num_inference_steps=8, bias="none")
    assert config_of("--tensor-dir x --config preset.json").shift == 2


def test_a_preset_loads_without_its_labels_zeros_and_inactive_settings(preset, capsys):
    preset(
        name="mine", description="a test", rank=8, alpha=16, target_modules_str="q_proj v_proj", learning_rate=2e-4,
        self_target_modules_str="", max_steps=0, early_stop_patience=0, sample_every_n_epochs=0, save_best_after=0,
        target_loss=0.0, target_loss_floor=0.01, loss_weighting="none", snr_gamma=0, chunk_duration=None, bias="none",
        gradient_checkpointing=True, gradient_checkpointing_ratio=0.5, save_best=True, lokr_use_scalar=True,
        oft_block_size=64, chunk_decay_every=10, ema_decay=0, ema_start_step=2000, warmup_start_factor=0.1,
    )  # fmt: skip
    expected = {"alpha": 16, "target_modules": ["q_proj", "v_proj"], "lr": 2e-4, "gradient_checkpointing": True}
    assert config_of("--config preset.json --tensor-dir x") == TrainConfig(tensor_dir="x", rank=8, **expected)
    assert capsys.readouterr().out.endswith("no meaning here: --gradient-checkpointing-ratio, --save-best\n")
    assert config_of("train --config preset.json -d x -r 2") == TrainConfig(tensor_dir="x", rank=2, **expected)


def test_zero_means_off_without_labels_and_in_a_flag(preset):
    preset(max_steps=0)
    assert config_of("--config preset.json --tensor-dir x").max_steps is None
    preset(max_steps=9, optimizer_type="prodigy")
    assert config_of("train --config preset.json -d x -m 0 --optimizer-type adamw") == TrainConfig(tensor_dir="x")


def test_all_that_is_lacked_is_named_at_once_and_before_preparing(preset):
    preset(optimizer_type="adafactor", target_loss=0.3, colour="red", adapter_type="lokr")
    with pytest.raises(InputError) as refusal:
        config_of("train --config preset.json -i a --loss-fn huber --huber-delta 1 --lokr-use-scalar --epocs 3")
    assert {line.split(" would change")[0] for line in str(refusal.value).splitlines()} == {
        "--epocs is not a flag (the nearest valid one is --epochs)",
        "preset.json: colour is not a setting",
        "--optimizer-type adafactor",
        "--target-loss 0.3",
        "--loss-fn huber",
        "--lokr-use-scalar",
    }


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({"name": "a", "rank": 0}, "-d x", "preset.json: --rank cannot be 0"),
        ({"name": "a", "dataset_dir": "D:\tensors"}, "", "preset.json: tensor_dir has a backslash"),
        ({"target_modules": ["q_proj"], "target_modules_str": "k_proj"}, "-d x", "target_modules is set twice"),
        ({"chunk_duration": 60}, "-d x --max-latent-length 750", "different windows"),
        ({}, "-d x --max-latent-length long", "--max-latent-length cannot be 'long'"),
        ({}, "-d x --max-latent-length 750 --chunk-decay-every 10", "--chunk-decay-every 10 would change"),
        ({}, "--preprocess -d x", "--audio-dir"),
        ({}, "--audio-dir my songs", "spaces in quotes"),
        ({}, "--audio-dir a --trigger my style", "spaces in quotes"),
        ({}, "-d x --timestep-mode discrete --num-inference-steps 50", "would change the result"),
    ],
)
def test_a_wrong_value_is_named(preset, settings, words, message):
    preset(**settings)
    with pytest.raises(InputError, match=message):
        config_of(f"train --config preset.json {words}")


@pytest.mark.parametrize(
    ("theirs", "flags"),
    [
        ("preprocess -i a -o t --normalize lufs --target-lufs -14", "--normalize loudness --preprocess-only"),
        (
            "preprocess a --tensor-output t --custom-tag zq --max-duration 0",
            "--trigger zq --max-duration 0 --preprocess-only",
        ),
        ("train --preprocess-only --audio-dir a -d t -M sft", "--model sft --preprocess-only"),
        ("fixed --preprocess --audio-dir a --tensor-output t --dataset-dir t --output-dir o", "--preprocess-only"),
        ("vanilla --preprocess --dataset-json a/d.json -d t", "--dataset-json a/d.json --preprocess-only"),
        ("train --preprocess --audio-dir a --tensor-output t --output-dir o", "--output-dir o"),
    ],
)
def test_a_line_that_prepares_becomes_one_with_audio_dir(theirs, flags):
    assert config_of(theirs).options == config_of(f"--audio-dir a --tensor-dir t {flags}").options


def test_a_line_of_ours_is_not_rewritten():
    words = ["--audio-dir", "a", "--caption", "calm, slow", "--rank", "4"]
    assert parse_line(words).words == words


def test_a_line_is_judged_by_what_it_does_there(preset):
    assert config_of("fixed -d x --num-devices 1 --strategy ddp") == TrainConfig(tensor_dir="x")
    with pytest.raises(InputError, match="--strategy ddp would change"):
        config_of("fixed -d x --num-devices 2 --strategy ddp")
    preset(name="stock", learning_rate=1e-4)
    assert config_of("--config preset.json -d x --optimizer-type prodigy").lr is None


def test_the_official_preprocess_says_that_it_stops(capsys):
    config_of("--yes fixed --preprocess --audio-dir a --dataset-dir t --output-dir o")
    assert "--preprocess prepares and stops" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("export a --target comfyui", "`convert"), ("-y audio-analyze -i a", "`describe"), ("captions", "--captions")],
)
def test_their_other_commands_name_what_there_is_here(cli, theirs, ours):
    status, _, err = cli(*theirs.split())
    assert status == 2 and "another trainer's command" in err and ours in err


def test_a_run_name_points_to_the_output_folder(capsys):
    config_of("--tensor-dir x -n first")
    assert "--run-name (--output-dir names a run)" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["train -d a -d b", "--tensor-dir a -d b", "--tensor-dir a --tensor-dir b"])
def test_a_second_tensor_folder_is_mentioned_once(capsys, line):
    assert config_of(line).tensor_dir == "b"
    assert capsys.readouterr().err.count("only the last") == 1


def test_torchrun_does_not_prepare(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "run `prepare` once" in cli("train", "--audio-dir", "a").err


@pytest.mark.parametrize(
    ("theirs", "flags"),
    [
        ("fixed --max-steps 9 --lr 1", "--no-target-mlp --val-split=0 --timestep-mode=continuous --cfg-ratio=0.15"),
        ("train --timestep-mode discrete --cfg-ratio 0 -e 5 --save-every 1", "--model=base --val-split=0"),
        ("", None),
    ],
)
def test_one_line_gives_the_flags_for_their_defaults(capsys, theirs, flags):
    config_of(f"{theirs} --dataset-dir x")
    out = capsys.readouterr().out
    assert out.endswith(f", add {flags}\n") and out.count("\n") == 1 if flags else out == ""


@pytest.mark.parametrize(
    ("words", "models"),
    [
        ("--describe", ("1.7B", "openai/whisper-large-v3-turbo")),
        ("--describe --instrumental --whisper-model w", ("1.7B", None)),
        ("--caption calm --whisper-model w -M sft", (None, "w")),
    ],
)
def test_describe_drafts_what_the_line_does_not_give(words, models):
    assert config_of(f"--audio-dir a {words}").drafting == Drafting(*models)


def test_one_line_goes_from_songs_to_an_adapter(cli, audio_install, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["train", "--audio-dir", "album", "-c", audio_install, "--device", "cpu", "-e", 1, "-r", 2, "-o", "run"]
    words += ["--instrumental", "--self-target-modules", "q_proj", "--cross-target-modules", "v_proj"]
    assert cli(*words).status == 2 and not (tmp_path / "run").exists()
    write_wav(tmp_path / "album/song.wav", torch.randn(2, SAMPLE_RATE) / 10)
    (tmp_path / "album/song.caption.txt").write_text("noise")
    status, _, err = cli(*words)
    assert status == 0, err
    stored = json.loads((tmp_path / "run/run_config.json").read_text())
    assert stored["tensor_dir"] == str(tmp_path / "preprocessed_tensors/album") and (tmp_path / "run/final").is_dir()
    assert json.loads((tmp_path / "run/run_info.json").read_text())["adapted_layers"] == 4
    (tmp_path / "run").rename(tmp_path / "moved")
    assert config_of("train --config moved/run_config.json -e 2").output_dir == str(tmp_path / "moved")
