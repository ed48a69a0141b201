"""Says at the start of a run what it will learn, and how."""

from ..decoder import FRAMES_PER_SECOND
from ..run_folder import Event
from ..runtime import detail, inline, listing, say
from ..settings import TrainConfig
from .adapters.card import KINDS
from .arguments import WIDTH
from .lines import CURRENT_LINE
from .songs.overview import clipped

CAPTIONS_SHOWN = 5


def introduce(config: TrainConfig, start: Event) -> None:
    if start["event"] != "start":
        return
    rank = "" if config.adapter_type == "lokr" else f"rank-{config.rank} "
    songs = [song for song in start["songs"] if not song["held_out"]]
    minutes = sum(song["frames"] for song in songs) / FRAMES_PER_SECOND / 60
    model = start["base_model"]["name"] or "the given decoder"
    adapter = (
        f"A {rank}{KINDS.get(config.adapter_type, config.adapter_type)} on {start['adapted_layers']} layers of {model}"
    )
    # An --audio-dir line has listed its songs before it encoded them.
    tell = detail if CURRENT_LINE.get() else say
    tell(f"{adapter} learns {len(songs)} songs ({minutes:.1f} min):")
    shown = songs if config.verbose else songs[:CAPTIONS_SHOWN]
    for song in shown:
        line = f"  {song['title']}: {song['caption'] or '(no caption stored)'}"
        tell(inline(line) if config.verbose else clipped(line, WIDTH))
    if len(songs) > len(shown):
        tell(f"  and {len(songs) - len(shown)} more; the `inspect` command shows every caption")
    epochs = round(start["total_steps"] / start["updates_an_epoch"], 1)
    detail(f"Up to {start['songs_an_update']} songs an update, for {epochs:g} epochs")
    hints = f", hints in {config.hint_ratio:.0%} of the passes" if config.hint_ratio else ""
    detail(f"Peak rate {config.lr:g}, {config.timestep_mode} times, condition dropout {config.cfg_ratio:g}{hints}")
    if config.val_every:
        held_out = [song["title"] for song in start["songs"] if song["held_out"]]
        which = (
            f"Held out: {listing(held_out)}; validating" if held_out else "No song is held out; measuring learned ones"
        )
        detail(f"{which} every {config.val_every} updates and after the last")
