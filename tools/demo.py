"""Makes a small model with random weights and a few synthetic songs, and trains on them. Needs no network."""

from ..acestep_lora import train
from ..runtime import InputError, read_json, say, user_path
from ..settings import CONFIG_FILE, TrainConfig
from .arguments import command_parser
from .history import History
from .synthetic import DEMO_MODEL, SMALL, write_model, write_songs

SONG_FRAMES = [100, 125, 150, 175, 200, 110, 135, 160, 185, 120]


def main(arguments: list[str]) -> int:
    parser = command_parser("demo", __doc__)
    parser.add_argument("--output-dir", type=user_path, default="demo_output", help="default: demo_output")
    folder = parser.parse_args(arguments).output_dir
    # The demo replaces an earlier demo, and never a real run.
    if (folder / CONFIG_FILE).exists() and not str(read_json(folder / CONFIG_FILE).get("model")).endswith(DEMO_MODEL):
        raise InputError(f"{folder} holds a run that is not a demo; choose another --output-dir")
    say("The model is random and the songs are synthetic: this shows the trainer at work, and makes no music")
    config = TrainConfig(
        model=str(write_model(folder / DEMO_MODEL, SMALL)),
        tensor_dir=str(write_songs(folder / "demo_songs", SONG_FRAMES, SMALL["hidden_size"])),
        output_dir=str(folder),
        overwrite=(folder / CONFIG_FILE).exists(),
        device="cpu",
        precision="fp32",
        rank=8,
        alpha=16,
        lr=5e-3,
        gradient_accumulation=2,
        epochs=40,
        save_every=20,
        log_every=20,
        val_split=0.2,
        val_every=16,
    )
    train(config)
    history = History.read(folder)
    last = history.validations[history.step].plain
    losses = f"{last.loss:.4f} with the adapter, {last.base_loss:.4f} for the base model"
    say(f"Held-out loss: {losses} ({last.gain:.0%} lower)")
    return 0
