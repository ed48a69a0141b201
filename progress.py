"""The listener that shows a run: a bar on a terminal, plain lines in a log."""

from .console import listing, progress_bar, say
from .decoder import FRAMES_PER_SECOND
from .options import TrainConfig
from .run import Event

CAPTIONS_SHOWN = 5


class Console:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.seconds = self.steps = 0.0

    def __call__(self, event: Event) -> None:
        kind, step = event["event"], event["step"]
        if kind == "start":
            self.introduce(event)
            self.total = event["total_steps"]
            self.bar = progress_bar(None, "Training", total=self.total, initial=step, unit="step")
        elif kind == "step":
            self.show_step(event)
        elif kind == "epoch" and self.bar.disable and event["loss"] is not None:
            say(f"epoch {event['epoch']}: mean loss {event['loss']:.4f}")
        elif kind == "validation":
            loss, base = event["val_loss"], event["base_val_loss"]
            say(f"step {step}: held-out loss {loss:.4f}, against the base model's {base:.4f}")
        elif kind == "save" and event["kind"] == "checkpoint":
            say(f"Saved {event['path']}")
        elif kind == "end":
            self.bar.close()
            self.conclude(event)

    def introduce(self, start: Event) -> None:
        config, songs = self.config, [song for song in start["songs"] if not song["held_out"]]
        kind = f"a rank-{config.rank} LoRA" if config.adapter_type == "lora" else "a LoKr"
        minutes = sum(song["frames"] for song in songs) / FRAMES_PER_SECOND / 60
        say(
            f"Training {kind} ({start['parameters']:,} trainable parameters in {start['adapted_layers']} layers) "
            f"for {start['base_model']['name'] or 'the given decoder'} on {len(songs)} songs ({minutes:.1f} min)"
        )
        for song in songs[:CAPTIONS_SHOWN]:
            say(f"  {song['name']}: {song['caption'] or '(no caption stored)'}")
        if len(songs) > CAPTIONS_SHOWN:
            say(f"  and {len(songs) - CAPTIONS_SHOWN} more; the `inspect` command shows every caption")
        epochs = start["total_steps"] / -(-len(songs) // start["songs_an_update"])
        say(
            f"{start['total_steps']} updates of up to {start['songs_an_update']} songs, in {round(epochs, 1):g} epochs "
            "(the official advice is about 800 epochs for 10 to 20 songs)"
        )
        say(f"Peak rate {config.lr:g}, {config.timestep_mode} times, condition dropout {config.cfg_ratio:g}")
        if held := [song["name"] for song in start["songs"] if song["held_out"]]:
            say(f"Held out: {listing(held)}; validating every {config.val_every} updates and after the last")

    def show_step(self, event: Event) -> None:
        step, self.seconds, self.steps = event["step"], self.seconds + event["seconds"], self.steps + 1
        figures = f"loss {event['loss']:.4f}, lr {event['lr']:.2e}"
        self.bar.set_postfix_str(f"epoch {event['epoch']}, {figures}", refresh=False)
        self.bar.update()
        if self.bar.disable and (step % self.config.log_every == 0 or step in (1, self.total)):
            pace = self.seconds / self.steps
            left = self.bar.format_interval(pace * (self.total - step))
            say(f"step {step}/{self.total}: {figures}, {pace:.2f} s/step, {left} left")

    def conclude(self, end: Event) -> None:
        if end["skipped"]:
            say(f"{end['skipped']} updates were skipped because they were not finite")
        if end["outcome"] == "stopped":
            say(f"Stopped after step {end['step']}")
        if end["outcome"] == "stopped_early":
            say(f"Ended early: no new best in {self.config.early_stop_patience} validations")
        if end["outcome"] in ("finished", "stopped_early"):
            say(f"Done after {end['step']} updates. Load this folder: {end['path']}")
            if end["best_step"]:
                say(f"The lowest held-out loss was at step {end['best_step']}; that adapter is in best/ beside it")
            say("In the official app, turn the INT8 option off first, or it refuses every adapter")
