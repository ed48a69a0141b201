"""Says at the start of a run what it will learn, and how."""

from ..decoder import FRAMES_PER_SECOND
from ..run_folder import Event
from ..runtime import listing, say
from ..settings import TrainConfig

CAPTIONS_SHOWN = 5


def introduce(config: TrainConfig, start: Event) -> None:
    if start["event"] != "start":
        return
    kind = {"lora": f"A rank-{config.rank} LoRA", "dora": f"A rank-{config.rank} DoRA", "lokr": "A LoKr"}
    songs = [song for song in start["songs"] if not song["held_out"]]
    minutes = sum(song["frames"] for song in songs) / FRAMES_PER_SECOND / 60
    model = start["base_model"]["name"] or "the given decoder"
    adapter = f"{kind.get(config.adapter_type, config.adapter_type)} on {start['adapted_layers']} layers of {model}"
    say(f"{adapter} learns {len(songs)} songs ({minutes:.1f} min):")
    for song in songs[:CAPTIONS_SHOWN]:
        say(f"  {song['title']}: {song['caption'] or '(no caption stored)'}")
    if len(songs) > CAPTIONS_SHOWN:
        say(f"  and {len(songs) - CAPTIONS_SHOWN} more; the `inspect` command shows every caption")
    epochs = round(start["total_steps"] / start["updates_an_epoch"], 1)
    say(f"Up to {start['songs_an_update']} songs an update, for {epochs:g} epochs")
    hints = f", hints in {config.hint_ratio:.0%} of the passes" if config.hint_ratio else ""
    say(f"Peak rate {config.lr:g}, {config.timestep_mode} times, condition dropout {config.cfg_ratio:g}{hints}")
    if config.val_every:
        held_out = [song["title"] for song in start["songs"] if song["held_out"]]
        which = (
            f"Held out: {listing(held_out)}; validating" if held_out else "No song is held out; measuring learned ones"
        )
        say(f"{which} every {config.val_every} updates and after the last")
