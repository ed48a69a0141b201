"""The engine that `train` uses wherever this folder is present."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Generator, Iterator

import torch
from torch import Tensor, nn

from ..acestep_lora import Engine, LossFunction, OnePass, Trainer, flow_loss, training_pass, validation_pass
from ..data import Dataset, Example, SongLoss, Stream
from ..decoder import BaseModel, Source
from ..runtime import DTYPES, InputError, RunError, detail, is_out_of_memory, seeded
from ..settings import ResolvedConfig
from . import batches, hardware
from .adapter_layers import SharedDropout, lean_layers
from .graphs import graphs_apply
from .kernels import is_all_ours
from .loading import load_packed
from .plan import plan_training, remedies
from .runner import Runner, transformed
from .torch_internals import is_compiler_error


class FastEngine(Engine):
    name = "fast"
    config: ResolvedConfig | None = None  # once there is a plan

    def use_device(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return hardware.use_device(device)

    def plan(
        self, config: ResolvedConfig, decoder: nn.Module, targets: list[str], data: Dataset, loss: LossFunction
    ) -> None:
        device = torch.device(config.device)
        self.config = config
        self.is_all_ours = is_all_ours(decoder)
        # Conditions are padded with graphs or without, so that the plan changes no rounding.
        is_padded = device.type == "cuda" and config.fast_kernels and self.is_all_ours
        self.padded_rows = batches.padded_sizes(data, config) if is_padded else {}
        with_graphs = graphs_apply(config, device, decoder, has_own_loss=loss is not flow_loss)
        shapes = batches.count_shapes(data, config, self.padded_rows)
        self.memory_plan = plan_training(decoder, targets, data, config, shapes, with_graphs)

    def load(self, source: Source, config: ResolvedConfig) -> BaseModel:
        device = torch.device(config.device)
        int8 = config.quantize == "int8"
        return load_packed(source, device, DTYPES[config.precision], int8, self.memory_plan.offloaded)

    @contextlib.contextmanager
    def prepared(self, trainer: Trainer) -> Iterator[None]:
        model = trainer.model
        # A short song may have more condition rows than tokens.
        tokens = max(
            max(batch.tokens(model.sizes), batch.rows) for batch in batches.largest_batches(trainer.data).values()
        )
        self.dropout = SharedDropout(trainer.adapter, model, trainer.config, tokens)
        self.runner = Runner(model, self.memory_plan, self.is_all_ours)
        with (
            lean_layers(model.decoder, trainer.adapter, self.dropout),
            transformed(model, self.runner, trainer.config.fast_kernels, trainer.config.compile),
        ):
            rehearsal = copy.copy(trainer)
            rehearsal.loss = flow_loss  # a caller's loss sees only real steps
            self.trial_step(rehearsal)
            detail(f"Speed: {self.runner.kernels}, {'with' if self.runner.graphs.most else 'without'} CUDA graphs")
            yield

    def prefetched(self, upcoming: Generator[list[Example], None, None]) -> Generator[list[Example], None, None]:
        return batches.prefetched(upcoming)

    def run(self, one_pass: OnePass, trainer: Trainer, examples: list[Example]) -> list[SongLoss]:
        in_batches = batches.in_batches(examples, trainer.config.batch_size)
        # An attempt that runs out of memory leaves a part of the gradient behind.
        return self.runner.retry_if_out_of_memory(
            lambda: self.run_batches(one_pass, trainer, in_batches), before_retry=trainer.adapter.zero_gradient
        )

    def run_batches(self, one_pass: OnePass, trainer: Trainer, in_batches: list[list[Example]]) -> list[SongLoss]:
        model = trainer.model
        losses = []
        for examples in in_batches:
            batch = batches.stacked(examples, model.null_condition, model.device, self.padded_rows)
            if model.decoder.training:
                self.dropout.draw(examples[0].seed)
            # A caller's loss or module may draw random numbers, which must come again on resuming.
            with seeded(model.device, examples[0].seed):
                # The base model is measured only once, which is not worth a graph.
                is_replayed = trainer.adapter.is_enabled
                losses.append(
                    self.runner.graphs.run(one_pass, trainer, batch) if is_replayed else one_pass(trainer, batch)
                )
        # Reading a loss waits for the device, so it is done once all passes are on their way.
        values = [value for batch_losses in losses for value in batch_losses.tolist()]
        return [example.with_loss(value) for example, value in zip(itertools.chain(*in_batches), values, strict=True)]

    def trial_step(self, trainer: Trainer) -> None:
        """Tries the heaviest batch, so that a song that cannot fit fails now and not an hour in. Then starts graphs."""
        config, data, runner = trainer.config, trainer.data, self.runner
        song, heaviest = batches.heaviest_batch(data)
        draws = data.examples(song, 2, Stream.VALIDATE, 0, 0, config.hint_ratio)  # none of which drops its condition
        stream = Stream.TRAIN if song in data.repeats else Stream.PRESERVE  # or a graph would serve no later pass
        first, second = (dataclasses.replace(example, stream=stream) for example in draws)

        def results_of_each_kind_of_pass() -> list[Tensor]:
            # The second batch differs in all its values, which shows whether a replay reads them.
            is_dropped = config.cfg_ratio and stream is Stream.TRAIN
            other = dataclasses.replace(second, loss_weight=0.5, condition=None if is_dropped else second.condition)
            trained = [[first] * heaviest.songs, [other] * heaviest.songs]
            if data.preserved:
                trained.append(data.examples(max(data.preserved, key=data.frames_used), 1, Stream.PRESERVE, 0, 0, 0))
            trainer.adapter.zero_gradient()
            losses = self.run_batches(training_pass, trainer, trained)
            validated = next(data.validation_examples(hinted=False), []) if config.val_every else []
            with trainer.evaluating(adapted=True):
                losses += self.run_batches(
                    validation_pass, trainer, batches.in_batches(validated, config.batch_size)[:2]
                )
            return [torch.tensor([one.loss for one in losses]), trainer.adapter.gradient.to("cpu", copy=True)]

        with self.errors_explained(InputError, f"on the longest song, {song.name}"):
            # The optimizer makes its state at the first update, so a stand-in takes that memory until then.
            future_bytes = trainer.adapter.gradient.numel() * config.optimizer_bytes
            stand_in = torch.empty(
                0 if trainer.optimizer.state else future_bytes, dtype=torch.uint8, device=runner.device
            )
            # A CPU takes minutes over a pass, so it skips the trial if the first update holds the longest song anyway.
            is_skipped = runner.device.type == "cpu" and data.updates_per_epoch == 1 and not config.compile
            if not is_skipped:
                self.run(training_pass, trainer, [first] * heaviest.songs)
            if runner.plan.graphs and not runner.plan.offloaded:
                runner.graphs.start(runner.plan.graphs, results_of_each_kind_of_pass)
            del stand_in

    @contextlib.contextmanager
    def errors_explained(self, kind: type[Exception], doing: str) -> Iterator[None]:
        """Turns a lack of memory, or a failure of the compiler, into an error of this kind with its remedy."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            config = self.config
            if config is None or isinstance(error, RunError):
                raise
            if is_out_of_memory(error):
                explained = kind(f"out of memory {doing}; {remedies(config, torch.device(config.device))}")
            elif config.compile and is_compiler_error(error):
                explained = kind(f"--compile failed here ({str(error).strip()[:300]}); leave it out")
            else:
                raise
            for note in getattr(error, "__notes__", []):
                explained.add_note(note)
            raise explained from error
