"""One callback's way through one validation or test run."""

from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.sharing import SharedPass, Sharer
from explainmetrics.callbacks.trainer import runtime_of
from explainmetrics.core.batch import Batch
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import sync_buffers
from explainmetrics.evaluation.sampler_padding import RepeatedSample
from explainmetrics.explainers.gradient import GradientRequest, TakenGradients
from explainmetrics.model.bound import BoundModel


class Evaluator(Protocol):
    model: BoundModel

    @property
    def request(self) -> GradientRequest | None:
        """The gradients that it can take from a pass that others share."""

    def read(self, batch: object) -> Batch: ...
    def start(self, model: nn.Module, runtime: Runtime, sources: int, first: Batch | None) -> None: ...
    def update(self, batch: Batch, source: int, real: slice, taken: TakenGradients | None) -> object: ...
    def compute(self, source: int) -> object: ...


E = TypeVar("E", bound=Evaluator)


class Run(Generic[E]):
    """An evaluator, and how far it is through each loader.

    Attributes:
        group: The runs of other callbacks that take the same gradients, and this one, at ``seat``.
    """

    def __init__(
        self, evaluator: E, loaders: Sequence[object], max_batches: int | None, batch_size: int | None
    ) -> None:
        self.evaluator, self.max_batches, self.batch_size = evaluator, max_batches, batch_size
        self.repeats = [RepeatedSample(loader) for loader in loaders]
        self.batches_seen = [0] * len(loaders)
        self.group: list[Run[Evaluator]] = []
        self.shared: SharedPass | None = None
        self.seat = 0
        self._has_started = False

    def ensure_started(self, trainer: Trainer, pl_module: LightningModule, first: Batch | None) -> None:
        """At the first batch and no sooner: other epoch-start hooks may swap in averaged weights."""
        if self._has_started:
            return
        self._has_started = True
        # Each rank has its own BatchNorm statistics until DDP's next forward, which comes after ours.
        if isinstance(trainer.model, DistributedDataParallel):
            sync_buffers(trainer.model)
        self.evaluator.start(pl_module, runtime_of(trainer, pl_module), len(self.repeats), first)

    def takes(self, batch_number: int) -> bool:
        return self.max_batches is None or batch_number < self.max_batches

    def read(self, batch: object, number: int) -> Batch:
        if self.shared and all(run.takes(number) for run in self.group):
            return self.shared.read(self.seat, batch)
        return self.evaluator.read(batch)

    def pieces(self, batch: Batch, loader: int, number: int) -> Iterator[tuple[Batch, slice, TakenGradients | None]]:
        """A batch in pieces of ``batch_size``, each with its real rows and, if they are shared, its gradients."""
        if self.shared:
            self.shared.model.clues = self.evaluator.model.clues
        real = self.repeats[loader].real_rows(number, batch.size)
        shared = self.shared if self.shared and self.shared.serves(self.seat) else None
        model = (shared or self.evaluator).model
        for index, (piece, rows) in enumerate(model.pieces(model.adapt(batch), real, self.batch_size)):
            if piece.size is None or len(range(piece.size)[rows]) or model.is_sharded:
                yield piece, rows, None if shared is None else shared.gradients(piece, index)

    def end_batch(self, loader: int) -> None:
        if self.shared and len({run.batches_seen[loader] for run in self.group}) == 1:  # all have had their turn
            self.shared.end_batch()


def share_passes(runs: Sequence[Run[Evaluator]], trainer: Trainer, pl_module: LightningModule) -> None:
    """Group the runs that call the model alike and differentiate the same output."""
    groups: dict[object, list[Run[Evaluator]]] = {}
    for run in runs:
        if (request := run.evaluator.request) is not None:
            rule = "label" if request.target is None else request.target
            groups.setdefault((rule, request.forward, request.mask, run.batch_size), []).append(run)
    for group in groups.values():
        sharers = [Sharer(request, run.evaluator.read) for run in group if (request := run.evaluator.request)]
        # Studies alone share nothing: each skips the samples outside its targets, and takes any kind of labels.
        if len(group) > 1 and any(sharer.request.target is not None for sharer in sharers):
            shared = SharedPass(sharers, pl_module, runtime_of(trainer, pl_module))
            for seat, run in enumerate(group):
                run.group, run.shared, run.seat = group, shared, seat
