"""What each process of a distributed test runs: ``scenarios.py STRATEGY DEVICES NODES ACCELERATOR SCENARIO...``.

Each scenario checks itself on every rank, then leaves a file to show that it ran there.
"""

import copy
import random
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.fsdp import fully_shard
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support import steps, trainers
from tests.support.metric_cases import CASES, CAVS, INPUTS, MAPS, MODEL, SIZE
from tests.support.trainers import CONCEPTS, NEGATIVES, REGIONS, Model, X, Y, callbacks, close, expected, loader, logged


def validate(ours, data, model=None, **options):
    return trainers.validate(ours, model, data, **settings() | options)


def settings():
    return hosts.trainer_options(devices=WORLD) if ACCELERATOR == "strict" else SETTINGS


def own_device():
    return torch.device(ACCELERATOR, None if ACCELERATOR == "cpu" else dist.get_rank() * (ACCELERATOR == "cuda"))


def assert_same_everywhere(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    assert all(repr(other) == repr(value) for other in everyone)


def total(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return sum(everyone)


class Check(L.Callback):
    """Checks from inside the run, which under ddp_spawn is the only place that has the ranks."""

    def __init__(self, rows, name):
        self.rows, self.name = rows, name

    def on_validation_end(self, run, model):
        if run.sanity_checking:
            return
        attribution, tcav = run.callbacks[:2]
        with torch.inference_mode(False), torch.enable_grad():
            assert logged(run) == close(expected(model, self.rows), TOLERANCE)
        assert total(int(attribution.metrics["sparseness"].num_scored)) == len(Y[self.rows])
        assert [row.num_samples for row in tcav.report.rows[::2]] == Y[self.rows].bincount(minlength=3).tolist()
        assert_same_everywhere((logged(run), tcav.report.rows, tcav.report.cavs["net.1"].vectors.tolist()))
        Path(f"{self.name}.{run.global_rank}").touch()


def exact():
    """23 samples, which 2, 3 and 4 do not divide."""
    validate([*callbacks(), Check(slice(None), "exact")], loader())


def padding():
    for rows in (slice(1), slice(2), slice(13)):  # fewer samples than ranks; a whole batch of padding
        model = Model().to(own_device())  # moving it in inference mode would make inference tensors of its weights
        with torch.inference_mode():  # Lightning leaves it off under gloo, and NCCL users get it
            validate([*callbacks(), Check(rows, "rows")], loader(rows, batch_size=3), model)
    shuffled = DistributedSampler(range(23), shuffle=True)
    for sampler, rows in ((shuffled, slice(None)), (BACKWARDS, BACKWARDS)):
        validate([*callbacks(), Check(rows, "sampler")], loader(sampler=sampler))
    batches = DataLoader([(X[i : i + 3], Y[i : i + 3], REGIONS[i : i + 3]) for i in range(0, 15, 3)], batch_size=None)
    validate([*callbacks(), Check(slice(15), "batches")], batches)
    parts = [slice(7), slice(4, None)]
    first, second = (expected(Model(), rows, suffix=f"/dataloader_idx_{i}") for i, rows in enumerate(parts))
    board = TensorBoardLogger("board", version=0)
    found = validate(callbacks(log_figures=True), [loader(rows) for rows in parts], logger=board)
    assert found == close(first | second, TOLERANCE)
    if dist.get_rank() == 0:  # three figures for each loader, each sent once
        events = EventAccumulator(board.log_dir).Reload()
        assert [len(events.Images(tag)) for tag in events.Tags()["images"]] == [1] * 6

    class Reversed(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    validate([*callbacks(), Check(slice(None), "reversed")], loader(sampler=Reversed(range(23))))


class Shards(IterableDataset):
    """Rank 0 gets most samples and, of three or more ranks, the last gets none."""

    def __iter__(self):
        rank, last = dist.get_rank(), max(1, dist.get_world_size() - 2)
        rows = range(17) if rank == 0 else range(16 + rank, 23, last) if rank <= last else ()
        return ((X[i], Y[i], REGIONS[i]) for i in rows)


def iterable():
    class Direct(Model):
        """Without buffers to broadcast: DDP itself waits for a rank that gets no batch."""

        def __init__(self):
            super().__init__()
            self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.named_buffers()]

    second = TCAVCallback("net.5", CONCEPTS, NEGATIVES, targets=[0], unpack=trainers.first_two, name="second")
    found = validate([*callbacks(), second], DataLoader(Shards(), batch_size=4), Direct())
    assert {key: value for key, value in found.items() if "second" not in key} == close(expected(Model()), TOLERANCE)
    validate([*callbacks(), Check(slice(None), "shards")], DataLoader(Shards(), batch_size=4), Direct())


def idle_rank_in_fit():
    """DDP broadcasts the model's buffers at the first validation batch, which the last rank never gets."""

    class AllButTheLast(IterableDataset):
        def __iter__(self):
            rows = range(dist.get_rank(), 23, WORLD - 1) if dist.get_rank() < WORLD - 1 else ()
            return ((X[i], Y[i], REGIONS[i]) for i in rows)

    run = trainers.trainer([*callbacks(), Check(slice(None), "idle")], **SETTINGS)
    run.fit(Model(), loader(), DataLoader(AllButTheLast(), batch_size=4))
    assert run.current_epoch == 2


def empty_loader():
    class Lopsided(Model):
        def val_dataloader(self):
            return loader(slice(8 * (self.global_rank == 0)))

    model = Lopsided()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainers.trainer(callbacks(), **SETTINGS, use_distributed_sampler=False).fit(model, loader())


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(1, 6, 6) + random.random()


def augmented_examples():
    def examples(x, workers):
        return DataLoader(Augmented(x), batch_size=4, num_workers=workers)

    tcav = TCAVCallback("net.1", {"a": examples(CONCEPTS["busy"], 1)}, examples(NEGATIVES, 1), targets=[0])
    validate([tcav], trainers.pairs())
    sets = {"a": examples(CONCEPTS["busy"], 0)}, examples(NEGATIVES, 0)
    alone = em.run_tcav(Model(), "net.1", *sets, (X, Y), targets=[0], progress=False)
    torch.testing.assert_close(tcav.report.cavs["net.1"].vectors, alone.cavs["net.1"].vectors)
    assert tcav.report.rows[0].score == close(alone.rows[0].score)


def foreign_sampler():
    for padding in (0, -23 % WORLD):
        mine = [*range(23), *range(padding)][dist.get_rank() :: WORLD]
        ours = [*callbacks(), Check(slice(None), "foreign")]
        validate(ours, loader(sampler=mine[::-1]), use_distributed_sampler=False)
    with pytest.raises(ValueError, match="would count twice") if padding else nullcontext():
        validate(callbacks()[:1], loader(sampler=SubsetRandomSampler(mine)), use_distributed_sampler=False)


def left_on_the_cpu():
    metric = em.Sparseness()
    metric.update(MAPS[dist.get_rank() :: WORLD].to(own_device()))
    assert metric.compute().item() == close(CASES["Sparseness"].reference(MAPS))


def concepts_are_shared_out():
    model, rows = Model(), []
    model.net[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0]) * (not torch.is_grad_enabled())))
    counted = L.pytorch.callbacks.LambdaCallback(on_validation_batch_end=lambda *_: rows.append("fitted"))
    model.validation_step = lambda batch, batch_idx: None  # so that only our passes count
    validate([callbacks()[1], counted], loader(), model)
    mine = sum(rows[: rows.index("fitted")])
    assert total(mine) == 52
    assert mine <= 52 / dist.get_world_size() + 5

    broken = TCAVCallback("net.1", {"a": X[:4, :, :2], "b": X[:4]}, targets=[0])  # fails on rank 0 alone
    with pytest.raises((RuntimeError, TypeError), match="Kernel size"):
        trainers.trainer([broken], **settings()).validate(Model(), trainers.pairs(), verbose=False)


def training():
    torch.testing.assert_close(*(trainers.trained_state(x, **SETTINGS) for x in (callbacks(), [])), rtol=0, atol=0)

    def by_backward(model, inputs, target):
        model(inputs).sum().backward()
        return inputs.grad

    states = [
        trainers.trained_state(x, **SETTINGS | {"strategy": DDPStrategy(static_graph=True)}, accumulate_grad_batches=1)
        for x in ([SparsenessCallback(by_backward, unpack=trainers.first_two)], [])
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    # After training, each rank has its own BatchNorm statistics, and rank 0's are the ones that get saved.
    run = trainers.trainer([*callbacks(), Check(slice(None), "fit")], **SETTINGS, num_sanity_val_steps=0)
    run.fit(Model(), loader(), loader())


class Sharded(Model):
    def configure_model(self):
        for module in (self.net[0], self.net[5], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    def strategy(**options):
        return {
            "strategy": ModelParallelStrategy(**{"data_parallel_size": WORLD, "tensor_parallel_size": 1, **options})
        }

    for rows in (slice(None), slice(1), slice(9)):
        found = validate(callbacks(), loader(rows), Sharded(), **strategy())
        assert found == close(expected(Model(), rows), TOLERANCE)
    subset = em.evaluate(Model(), (X, Y), em.Sparseness(), max_samples=5, progress=False).rows[0].mean
    found = validate([SparsenessCallback(max_samples=5)], trainers.pairs(), Sharded(), **strategy())
    assert found == close({"val/sparseness": subset}, TOLERANCE)
    several = torch.stack([Y >= 0, Y == 2, Y == 2], dim=1)  # one rank alone needs more backward passes
    tcav = TCAVCallback("net.1", CONCEPTS, NEGATIVES, targets=range(3))
    validate([tcav], DataLoader(TensorDataset(X, several), batch_size=4), Sharded(), **strategy())
    plain = em.run_tcav(Model(), "net.1", CONCEPTS, NEGATIVES, (X, several), targets=range(3), progress=False)
    assert [row.score for row in tcav.report.rows] == close([row.score for row in plain.rows], TOLERANCE)

    states = [trainers.trained_state(x, Sharded(), **SETTINGS | strategy()) for x in (callbacks(), [])]
    local = [{key: x.to_local() if hasattr(x, "to_local") else x for key, x in state.items()} for state in states]
    torch.testing.assert_close(*local, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="tensor parallelism"):
        validate(
            [SparsenessCallback()], loader(), Sharded(), **strategy(data_parallel_size=1, tensor_parallel_size=WORLD)
        )


def metrics():
    """The contract suite's several-process half: uneven ranks, and then a rank with nothing."""
    rank, device = dist.get_rank(), own_device()
    for cuts in ([3, 10, 12][: WORLD - 1], [0, 20, SIZE][: WORLD - 1]):
        mine = torch.arange(SIZE).tensor_split(cuts)[rank]
        for case in list(CASES.values())[:: 1 if WORLD == 2 and ACCELERATOR == "cpu" else 4]:
            for options in [{}, {"reduction": "none"}][: 1 + case.per_sample]:
                metric, alone = (
                    case.make(**options).to(device, torch.float64),
                    case.make(**options, sync_on_compute=False),
                )
                for rows in mine.split(4) if len(mine) else ():
                    metric(*case.rows(rows))
                alone.update(*case.data)
                torch.testing.assert_close(
                    metric.compute().cpu(), alone.compute(), rtol=0, atol=case.tolerance * (not case.exact)
                )
                if rank == WORLD - 1:  # neither a refusal nor an update on one rank stops the next sync
                    with pytest.raises(ValueError, match="shape"):
                        metric(case.data[0][0], *case.data[1:])
                    metric.update(*case.rows([0]))
                alone.update(*case.rows([0]))
                torch.testing.assert_close(
                    metric.compute().cpu(), alone.compute(), rtol=0, atol=case.tolerance * (not case.exact)
                )


def process_groups():
    """`evaluate` and `run_tcav` in a group of all ranks, and in one without rank 0."""
    model, everyone = Model().to(own_device()), list(range(WORLD))
    table = {"mass": em.RelevanceMassAccuracy(), "infidelity": em.Infidelity(num_draws=3)}
    study = {"targets": range(3), "unpack": trainers.first_two, "progress": False, "impact": True}
    for ranks in [everyone, everyone[1:]][: 1 + (WORLD > 2)]:
        group = dist.new_group(ranks)
        if dist.get_rank() not in ranks:
            continue
        for size in (23, 1):
            sampler = DistributedSampler(range(size), len(ranks), dist.get_rank(group), shuffle=True)
            shard, whole = loader(slice(size), sampler=sampler), loader(slice(size))
            found, alone = em.evaluate(model, shard, table, process_group=group), em.evaluate(model, whole, table)
            torch.testing.assert_close(found.scores, alone.scores, rtol=0, atol=1e-4)
            report = em.run_tcav(model, "net.1", CONCEPTS, NEGATIVES, shard, process_group=group, **study)
            wanted = em.run_tcav(model, "net.1", CONCEPTS, NEGATIVES, whole, **study)
            for ours, theirs in zip(report.to_dicts(), wanted.to_dicts(), strict=True):
                assert ours == close(theirs, 1e-4)
        is_first = dist.get_rank(group) == 0
        assert em.evaluate(model, loader() if is_first else [], table, process_group=group).rows[0].num_samples == 23
        with pytest.raises((ValueError, RuntimeError), match="Number them 0 to 2"):
            em.evaluate(model, (X, Y + is_first, REGIONS), table, process_group=group)


def one_task():
    """A count regression, of which the first rank sees only 0 and 1."""
    torch.manual_seed(0)
    model, x = torch.nn.Linear(6, 1), torch.randn(6 * WORLD, 6)
    in_turn = torch.arange(len(x))
    counts = torch.where(in_turn % WORLD == 0, in_turn // WORLD % 2, in_turn % 5 + 2)
    options = {"explainers": "input_x_gradient", "controls": False, "progress": False}
    alone = em.evaluate(model, (x, counts), em.Deletion(), task="regression", **options).rows[0].mean
    callback = AttributionCallback({"deletion": em.Deletion()}, "input_x_gradient")
    found = validate([callback], DataLoader(TensorDataset(x, counts), 2), trainers.Wrapped(model))
    assert found == close({"val/deletion": alone})
    mine = slice(dist.get_rank(), None, WORLD)
    shared = em.evaluate(model, (x[mine], counts[mine]), em.Deletion(), process_group=dist.group.WORLD, **options)
    assert shared.rows[0].mean == close(alone)


def shards_in_a_row():
    """Shards that follow one another give what one process gives, with every explainer's draws."""
    mine, explainers = torch.arange(23).tensor_split(WORLD)[dist.get_rank()], ["saliency", "random"]
    options = {"batch_size": 4, "progress": False}
    alone = em.evaluate(Model(), (X, Y), em.Sparseness(), explainers, **options)
    shared = em.evaluate(
        Model(), (X[mine], Y[mine]), em.Sparseness(), explainers, process_group=dist.group.WORLD, **options
    )
    torch.testing.assert_close(shared.scores, alone.scores, rtol=0, atol=1e-6)


def one_subset():
    """`max_samples` picks the same samples under Lightning, from a shared dataset, from shards and in one process."""
    options, mine = {"max_samples": 9, "progress": False}, torch.arange(23).tensor_split(WORLD)[dist.get_rank()]
    alone = em.evaluate(Model(), (X, Y), em.Sparseness(), **options)
    shared = DataLoader(TensorDataset(X, Y), 4, sampler=DistributedSampler(range(23), shuffle=True))
    for data in (shared, (X[mine], Y[mine])):
        found = em.evaluate(Model(), data, em.Sparseness(), process_group=dist.group.WORLD, **options)
        torch.testing.assert_close(found.scores, alone.scores, rtol=0, atol=1e-6)
    callback = SparsenessCallback(max_samples=9)
    assert validate([callback], trainers.pairs()) == close({"val/sparseness": alone.rows[0].mean})
    assert total(int(callback.metrics["sparseness"].num_scored)) == 9


def a_failure_on_one_rank():
    """The step communicates in every batch, so the failing rank must stay in the loop."""

    class Talking(Model):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            total(1)

    for batch in (0, 1):

        def unpack(item, calls=iter(range(99)), batch=batch):  # noqa: B008
            assert next(calls) != batch or dist.get_rank() != WORLD - 1, "a malformed shard"
            return item[:2]

        with pytest.raises((AssertionError, RuntimeError), match="a malformed shard"):
            validate([SparsenessCallback(unpack=unpack)], loader(), Talking())


def followed_steps():
    """A step without a `forward`, which normalises and sorts its rows; also where the last rank has no batch."""

    def step(module, batch):
        order = batch["x"].norm(dim=1).argsort()
        return torch.nn.functional.cross_entropy(module.net(batch["x"][order].tanh()), batch["y"][order])

    def rows(x):
        return [{"x": a, "y": b} for a, b in zip(x[:19], steps.Y, strict=False)]

    class AllButTheLast(IterableDataset):
        def __iter__(self):
            return iter(rows(steps.X)[dist.get_rank() :: WORLD - 1] if dist.get_rank() < WORLD - 1 else [])

    torch.manual_seed(0)
    net, x, y = steps.mlp(), steps.X[:19].tanh(), steps.Y[:19]
    alone = em.run_tcav(net, "0", {"c": steps.CONCEPT[:19].tanh()}, steps.NEGATIVES[:19].tanh(), (x, y), targets=[0])
    for data in (rows(steps.X), AllButTheLast()):
        examples = {"c": DataLoader(rows(steps.CONCEPT), 4)}, DataLoader(rows(steps.NEGATIVES), 4)
        ours = [SparsenessCallback(), TCAVCallback("net.0", *examples, targets=[0])]
        found = validate(ours, DataLoader(data, 4), steps.module_of(step, net=net))
        assert found["val/sparseness"] == close(steps.saliency_gini(net, x, y))
        assert total(int(ours[0].metrics["sparseness"].num_scored)) == 19
        assert ours[1].report.rows[0].num_samples == 7
        torch.testing.assert_close(ours[1].report.cavs["net.0"].vectors, alone.cavs["0"].vectors)


def batches_of_none():
    """Unreadable samples, which make the first rank's first batch None, and some batches of examples."""

    def skipping(samples):
        return None if samples[0] is None else default_collate(samples)

    def with_gaps(x):
        rows = list(zip(x, steps.Y, strict=True))
        return [None, *rows[:5], None, None, *rows[5:]]

    torch.manual_seed(0)
    net, groups = steps.mlp(), torch.arange(24) // 3
    module = steps.module_of(lambda m, b: b and torch.nn.functional.cross_entropy(m.net(b[0].tanh()), b[1]), net=net)
    concept = em.Concept(steps.CONCEPT.tanh(), groups=groups[[x is not None for x in with_gaps(steps.X)]])
    alone = em.run_tcav(net, "0", {"c": concept}, steps.NEGATIVES.tanh(), (steps.X.tanh(), steps.Y), targets=[0])
    examples = {"c": em.Concept(with_gaps(steps.CONCEPT), groups=groups)}, with_gaps(steps.NEGATIVES)
    ours = [SparsenessCallback(), TCAVCallback("net.0", *examples, targets=[0])]
    found = validate(ours, DataLoader(with_gaps(steps.X), 1, collate_fn=skipping), module)
    assert found["val/sparseness"] == close(steps.saliency_gini(net, steps.X.tanh()))
    assert ours[1].report.rows[0].effect_low == close(alone.rows[0].effect_low, 1e-4)


def nobody_sharded_it():
    for data in (loader(), loader(shuffle=True)):
        validate([*callbacks(), Check(slice(None), "whole")], data, use_distributed_sampler=False)


def objects_leave_from_the_models_device():
    if ACCELERATOR == "strict":
        from integration.devices.stand_in.device import RULES, SECOND

        RULES.own = dist.get_rank()
        model = Model().to(SECOND if RULES.own else own_device())
        mine = slice(dist.get_rank(), None, WORLD)
        found = em.evaluate(model, (X[mine], Y[mine]), em.Sparseness(), process_group=dist.group.WORLD)
        assert found.rows[0].num_samples == 23
        RULES.own = 0


class Logging(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = copy.deepcopy(MODEL)
        self.sparseness, self.tcav = em.Sparseness(), em.TCAVScore(self.head, CAVS[:1], 1)

    def validation_step(self, batch, batch_idx):
        self.sparseness(batch[0])
        self.tcav(batch[1])
        self.log_dict({"sparseness": self.sparseness, "tcav": self.tcav})


def self_log():
    data = DataLoader(TensorDataset(MAPS[:12], INPUTS[:12]), batch_size=2)
    wanted = {
        "sparseness": CASES["Sparseness"].reference(MAPS[:12]),
        "tcav": CASES["TCAVScore"].reference(INPUTS[:12])[0],
    }
    assert validate([], data, Logging()) == close({key: float(value) for key, value in wanted.items()})


def plain_loops():
    """Scoring the wrapped model itself, between training steps, under DDP and under Fabric."""
    fabric = L.Fabric(**SETTINGS)
    fabric.launch()
    for wrap in (torch.nn.parallel.DistributedDataParallel, fabric.setup):
        weights = []
        for scored in (False, True):
            inner = copy.deepcopy(MODEL).to(fabric.device)
            model, optimiser = wrap(inner), torch.optim.SGD(inner.parameters(), lr=0.1)
            metric, mine = em.TCAVScore(model, CAVS, 1).to(fabric.device), INPUTS[dist.get_rank() :: WORLD]
            for _ in range(3):
                optimiser.zero_grad()
                model(mine.to(fabric.device)).square().mean().backward()
                optimiser.step()
                if scored:
                    metric.reset()
                    metric.update(mine)
                    torch.testing.assert_close(metric.compute(), em.functional.tcav_score(INPUTS, inner, CAVS, 1))
            weights.append(inner.state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0)


STRATEGY, DEVICES, NODES, ACCELERATOR, *SCENARIOS = sys.argv[1:]
SETTINGS = {"strategy": STRATEGY, "devices": int(DEVICES), "num_nodes": int(NODES), "accelerator": ACCELERATOR}
WORLD, TOLERANCE = int(DEVICES) * int(NODES), 0.02 if ACCELERATOR == "cuda" else 1e-6
if ACCELERATOR == "strict":  # whose imitation of TF32 would hide a sample that is counted twice
    torch.backends.cudnn.allow_tf32 = False
BACKWARDS = [20, 20, *range(11, 0, -1)]  # a repeat on purpose, which must count twice

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if ACCELERATOR == "strict":
        from integration.devices.stand_in import hosts

        hosts.nccl_rules()
    for scenario in SCENARIOS:
        globals()[scenario]()
        if dist.is_initialized():
            Path(f"{scenario}.{dist.get_rank()}").touch()
    if dist.is_initialized():  # or Gloo's threads may abort the process while Python shuts down
        dist.destroy_process_group()
