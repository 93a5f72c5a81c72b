"""The callbacks change nothing about training, share their pass, and can skip epochs."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from captum.attr import LayerActivation
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset
from torchmetrics import MeanMetric, MultioutputWrapper

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support.trainers import (
    CONCEPTS,
    NEGATIVES,
    Model,
    Wrapped,
    X,
    Y,
    callbacks,
    close,
    expected,
    gini,
    input_gradients,
    loader,
    logged,
    pairs,
    trained_state,
    trainer,
    validate,
)

pytestmark = pytest.mark.filterwarnings("ignore:Target . has no score")


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Cursor(IterableDataset):
    """Keeps its position in itself."""

    def __iter__(self):
        self.position = -1
        return self

    def __next__(self):
        self.position += 1
        if self.position == len(X):
            raise StopIteration
        return X[self.position], Y[self.position]


PAIRS = TensorDataset(X, Y)
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 23, 4)]
LOADERS = {
    "persistent workers": lambda _: DataLoader(Stream(), 4, num_workers=1, persistent_workers=True),
    "a stream's own position": lambda _: DataLoader(Cursor(), 4),
    "a stream's generator": lambda generator: DataLoader(Stream(), 4, generator=generator),
    "a sampler's generator": lambda generator: DataLoader(PAIRS, 4, sampler=SubsetRandomSampler(range(20), generator)),
    "ready batches": lambda generator: DataLoader(BATCHES, None, shuffle=True, generator=generator),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_train_loader_can_be_the_negatives(make):
    def fit(measured):
        L.seed_everything(0, verbose=False)
        generator, model = torch.Generator().manual_seed(0), Model()
        train = make(generator)

        def study(trainer, module, *_):
            em.run_tcav(module, "net.1", CONCEPTS, train, train, targets=[0], progress=False)

        ours = (
            [TCAVCallback("net.1", CONCEPTS, train, targets=[0]), LambdaCallback(on_validation_end=study)]
            if measured
            else []
        )
        run = trainer(ours, val_check_interval=4)
        run.fit(model, train, pairs())
        return run.global_step, model.state_dict(), generator.get_state()

    torch.testing.assert_close(fit(True), fit(False), rtol=0, atol=0)


class Writes(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.scale, self.seen = write, nn.Parameter(torch.ones(16)), 0
        self.register_buffer("shift", torch.zeros(16))
        self.register_buffer("bank", torch.zeros(2**20 + 1))
        self.plain, self.table = torch.zeros(16), nn.Embedding(3, 16, max_norm=1.0 if write is None else None)

    def forward(self, x):
        if self.write is not None:
            with torch.no_grad():
                self.write(self, x.mean(0))
        rows = self.table(x[:, :3].argmax(1))
        return x * self.scale - self.shift.clone() - self.plain.clone() - self.bank[0].clone() + rows


def start_from_data(layer, mean):
    if not layer.seen:
        layer.scale.copy_(1 + mean.abs())
    layer.seen += 1


WRITES = {
    "a buffer, in place": lambda layer, mean: layer.shift.lerp_(mean, 0.1),
    "a buffer, anew": lambda layer, mean: setattr(layer, "shift", 0.9 * layer.shift + 0.1 * mean),
    "a large buffer": lambda layer, mean: layer.bank[:16].add_(mean, alpha=0.1),
    "a plain tensor": lambda layer, mean: layer.plain.lerp_(mean, 0.1),
    "a weight": lambda layer, mean: layer.scale.mul_(0.99),
    "a weight's data": lambda layer, mean: layer.scale.data[:4].mul_(0.99),
    "a weight's data, anew": lambda layer, mean: setattr(layer.scale, "data", layer.scale.data * 0.99),
    "an embedding's max_norm": None,
    "a start from data": start_from_data,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("chosen", [slice(None), slice(1, None)], ids=["shared", "a study alone"])
def test_a_model_that_writes_to_itself_trains_the_same(write, chosen):
    class Idle(Model):
        def validation_step(self, batch, batch_idx):  # so that only our passes could write
            pass

    def model():
        torch.manual_seed(0)
        built = Idle()
        built.net.insert(7, Writes(write))
        return built

    torch.testing.assert_close(trained_state(callbacks()[chosen], model()), trained_state([], model()), rtol=0, atol=0)


def test_a_flag_goes_back_along_with_the_tensors_that_it_describes():
    class SetsUp(Model):
        ready, shape, offsets = False, None, torch.empty(0)

        def forward(self, x):
            if not self.ready:
                self.net[1].running_mean.fill_(0.3)
                self.ready = True
            if self.shape != x.shape[1:]:
                self.shape, self.offsets = x.shape[1:], torch.arange(3.0)
            return self.net(x) + self.offsets

    torch.testing.assert_close(trained_state(callbacks(), SetsUp()), trained_state([], SetsUp()), rtol=0, atol=0)


def test_a_stream_that_does_not_pickle_whole():
    class Delegating(IterableDataset):
        def __init__(self):
            self.file = list(NEGATIVES)

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __getstate__(self):
            return {"file": None}

        def __iter__(self):
            return iter(self.file)

    assert validate([TCAVCallback("net.1", CONCEPTS, Delegating(), targets=[0, 2])]) == close(validate([study()]))


def test_a_metric_that_is_also_part_of_the_module_keeps_its_state():
    model = Model()
    model.mean = MeanMetric()
    found = validate([AttributionCallback({"mean": model.mean})], model)
    assert found == close({"val/mean": input_gradients(Model()).abs().mean().item()})


def test_two_threads_measure_one_model():
    model = Model()
    before, wanted = copy.deepcopy(model), em.layer_gradients(model, "net.1", X, Y)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: em.layer_gradients(model, "net.1", X, Y), range(40)):
            torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_backward_pass_without_a_deterministic_kernel_does_not_end_the_run():
    class Nondeterministic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):  # `put_` is refused on the CPU as adaptive pooling's backward is on CUDA
            return torch.zeros_like(gradient).put_(torch.arange(gradient.numel()), gradient)

    model = Wrapped(Model().net, lambda net, x: net(Nondeterministic.apply(x)))
    try:
        found = validate([SparsenessCallback()], model, deterministic=True)
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert found == close({"val/sparseness": expected(Model())["val/sparseness"]})


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_an_error_a_callback_holds_nothing_of_the_run(error):
    class Failing(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise error

    ours, model = callbacks(log_figures=True), Failing()
    with pytest.raises((RuntimeError, SystemExit)):
        validate(ours, model, loader())
    for callback in ours:  # Lightning lends the module's own methods to every callback
        del callback.log, callback.log_dict
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    assert [metric.update_count for metric in ours[0].metrics.values()] == [0, 0, 0]
    assert validate(ours, data=loader()) == close(expected(Model()))


def rows_with_gradients(model):
    rows = []
    model.net[-1].register_forward_hook(lambda _, args, output: rows.append(len(output) * output.requires_grad))
    return rows


def study(**options):
    return TCAVCallback("net.1", CONCEPTS, NEGATIVES, **{"targets": [0, 2], **options})


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (lambda: [SparsenessCallback(), study()], 1),
        (
            lambda: [
                study(pool="mean"),
                SparsenessCallback("input_x_gradient", layer="net.5"),
                SparsenessCallback(name="b"),
            ],
            1,
        ),
        (lambda: [SparsenessCallback(), study(unpack=lambda batch: batch[:2])], 1),
        (lambda: [SparsenessCallback(), study(targets=range(3), unpack=lambda batch: (batch[0] * 2, batch[1]))], 2),
        (
            lambda: [
                study(targets=range(3), unpack=lambda b: (b[0], (2 - b[1]).tolist())),
                SparsenessCallback(unpack=lambda b: (b[0], b[1].tolist())),
            ],
            2,
        ),
        (lambda: [study(unpack=lambda batch: (batch[0], None)), SparsenessCallback()], 2),
        (lambda: [SparsenessCallback(target="prediction"), study(targets=range(3))], 2),
        (lambda: [SparsenessCallback(max_batches=1), study(targets=range(3))], 1),
    ],
)
def test_callbacks_share_a_pass_where_their_options_allow(make, passes):
    model = Model()
    rows, apart = rows_with_gradients(model), {key: x for one in make() for key, x in validate([one]).items()}
    assert validate(make(), model) == close(apart)
    assert sum(size for size in rows if size != 2) == passes * len(X)  # probes have two rows


@pytest.mark.parametrize("targets", [None, [0], [0, 1]])
@pytest.mark.parametrize("metric", [em.Sparseness, em.Deletion])
def test_a_shared_pass_through_a_single_output(targets, metric):
    def make():
        return [AttributionCallback({"m": metric()}, "input_x_gradient"), study(targets=targets)]

    model, data = Model(), DataLoader(TensorDataset(X, (Y == 1).float()), batch_size=4)
    model.net[7] = nn.Linear(16, 1)
    assert validate(make(), model, data) == close(
        {k: x for one in make() for k, x in validate([one], model, data).items()}
    )


@pytest.mark.parametrize("together", [False, True])
def test_batch_size_splits_our_passes(together):
    model = Model()
    rows, ours = rows_with_gradients(model), callbacks(batch_size=3)
    data, found = loader(batch_size=10), {}
    for group in [ours] if together else [[one] for one in ours]:
        found |= validate(group, model, data)
    assert found == close(expected(Model()))
    assert max(rows) == 3


def test_pieces_suit_a_model_that_squeezes_and_keep_no_graph():
    def call(net, x):
        hidden = net[:-1](x)
        assert not any(reference() for reference in earlier)
        earlier.append(weakref.ref(hidden))
        return net[-1](hidden.squeeze())[:, :3]

    earlier, data = [], DataLoader(PAIRS, batch_size=10)
    ours = [SparsenessCallback(batch_size=3), TCAVCallback("net.1", cavs=torch.eye(80)[:2], targets=[0], batch_size=3)]
    found = validate(ours, Wrapped(Model().net, call), data, precision="16-true")
    assert found["val/sparseness"] == close(expected(Model())["val/sparseness"], 0.01)


def test_splitting_does_not_make_counts_look_like_classes():
    def run(**options):
        return validate([AttributionCallback({"d": em.Deletion()}, "input_x_gradient", **options)], model, data)

    model, data = Model(), DataLoader(TensorDataset(X, torch.arange(23) // 6), batch_size=23)
    model.net[7] = nn.Linear(16, 1)
    assert run(batch_size=4) == close(run())


def test_a_skipped_epoch_credits_no_value_to_its_weights():
    best, logger = ModelCheckpoint(monitor="val/sparseness", mode="max", save_top_k=-1), CSVLogger(".")
    stop = EarlyStopping("val/tcav/net.1/0/busy", check_finite=False, patience=9)
    options = {"max_epochs": 5, "enable_checkpointing": True, "logger": logger, "num_sanity_val_steps": 0}
    run = trainer([best, stop, *callbacks(every_n_epochs=2)], **options)
    run.fit(Model(), loader(), loader())
    scores = [score.item() for score in best.best_k_models.values()]
    true = [expected(Model.load_from_checkpoint(path))["val/sparseness"] for path in best.best_k_models]
    assert scores == close([-torch.inf, true[1], -torch.inf, true[3], -torch.inf])
    assert all(value != value for value in logged(run).values())
    assert len(open(logger.experiment.metrics_file_path).readlines()) == 1 + 2  # noqa: SIM115
    assert run.validate(model := Model(), loader(), verbose=False) == [close(expected(model))]
    with pytest.raises(ValueError, match="check_finite=False"):
        trainer([EarlyStopping("val/sparseness"), SparsenessCallback(every_n_epochs=2)]).fit(Model(), pairs(), pairs())


def test_a_captum_class_without_a_target():
    found = validate([SparsenessCallback(LayerActivation, layer="net.0")])
    assert found == close({"val/sparseness": gini(Model().net[0](X).abs().mean(1))})


def test_a_wrapper_that_takes_only_tensors():
    found = validate([AttributionCallback({"s": MultioutputWrapper(em.Sparseness(), 6)})])
    maps = input_gradients(Model())
    assert found == close({f"val/s/{column}": gini(maps[..., column]) for column in range(6)})
