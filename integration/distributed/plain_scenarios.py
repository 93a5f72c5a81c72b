"""What each process runs without Lightning: ``torchrun plain_scenarios.py SCENARIO...``. Each checks itself."""

import copy
import sys
import time
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import explainmetrics as em
from explainmetrics.model.execution.modes import is_sharded
from tests.support.results import assert_same
from tests.support.trainers import CONCEPTS, NEGATIVES, Model, X, Y, close

METRICS = [em.Sparseness(), em.Deletion(steps=2)]


def together(function, *args, **options):
    return function(*args, process_group=dist.group.WORLD, progress=False, **options)


def share(rows):
    return rows.tensor_split(WORLD)[RANK]


def assert_same_table(found, wanted, explainers=("saliency",)):
    for name in explainers:
        torch.testing.assert_close(found.scores[name], wanted.scores[name], rtol=0, atol=1e-5)


def assert_same_report(found, wanted):
    for ours, theirs in zip(found.to_dicts(), wanted.to_dicts(), strict=True):
        assert ours == close(theirs, 1e-4)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def resuming():
    """One rank fails halfway. Each goes on from its own file, and the result takes the files' place."""
    rows = []

    def explainer(model, x, target):
        rows.append(len(x))
        if RANK == 1 and len(rows) == most:
            raise OSError("out of time")
        return x

    dataset, explainers = TensorDataset(X, Y), {"x": explainer, "given": X**2}
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
    run = partial(together, em.evaluate, Model(), loader, METRICS, explainers, batch_size=2)
    most = 4
    with pytest.raises((OSError, RuntimeError), match="out of time"):
        run(resume="run.json")
    most, rows[:] = 0, []
    resumed = run(resume="run.json")
    assert len(rows) < len(loader)
    dist.barrier()
    assert [file.name for file in Path().glob("run.json*")] == ["run.json"]
    for found in (resumed, em.Evaluation.load("run.json"), run(resume="run.json")):
        assert_same(found, run())
    alone = em.evaluate(Model(), (X, Y), METRICS, explainers, progress=False)
    assert_same_table(resumed, alone, ("x", "given"))
    assert all(abs(row.difference) < 1e-5 for row in resumed.against(alone).rows)
    assert resumed.by(Y).keys() == {0, 1, 2}
    for kept in (slice(8), [*range(len(X)), 0, 0]):  # fewer samples, and more
        other = TensorDataset(X[kept], Y[kept])
        loader = DataLoader(other, 2, sampler=DistributedSampler(other))
        run = partial(together, em.evaluate, Model(), metrics=METRICS, resume="plain.json")
        run(DataLoader(dataset, 2, sampler=DistributedSampler(dataset)))
        finished = Path("plain.json").read_bytes()
        with pytest.raises((ValueError, RuntimeError), match="another run"):
            run(loader)
        assert Path("plain.json").read_bytes() == finished


def accelerates_loaders():
    """They fill the last batches up with the first samples."""
    for size in (23, 3, 16):
        alone = em.evaluate(Model(), (X[:size], Y[:size]), METRICS, progress=False)
        for shuffle, how in [
            (False, {}),
            (True, {}),
            (False, {"split_batches": True}),
            (False, {"even_batches": False}),
        ]:
            plain = DataLoader(TensorDataset(X[:size], Y[:size]), 2 * WORLD, shuffle)
            prepared = prepare_data_loader(plain, None, WORLD, RANK, **how)
            assert_same_table(together(em.evaluate, Model(), prepared, METRICS), alone, ("saliency", "random"))
    alone = em.evaluate(Model(), (X, Y), METRICS, progress=False)
    for dispatch in (False, True):
        prepared = prepare_data_loader(
            DataLoader(Stream(), 4), "cpu", WORLD, RANK, False, True, dispatch_batches=dispatch
        )
        assert_same_table(together(em.evaluate, Model(), prepared, METRICS), alone)
    examples = prepare_data_loader(DataLoader(CONCEPTS["busy"], 4), None, WORLD, RANK)
    found = together(em.run_tcav, Model(), "net.1", {"busy": examples}, NEGATIVES, (share(X), share(Y)), targets=[0])
    assert_same_report(found, em.run_tcav(Model(), "net.1", {"busy": CONCEPTS["busy"]}, NEGATIVES, (X, Y), targets=[0]))


def data_that_nobody_sharded():
    for options in ({}, {"max_samples": 7}, {"groups": Y}):
        alone = em.evaluate(Model(), (X, Y), METRICS, progress=False, **options)
        for data in ((X, Y), DataLoader(TensorDataset(X, Y), 4, shuffle=True)):
            found = together(em.evaluate, Model(), data, METRICS, **options)
            assert (found.rows[0].num_samples, found.rows[0].low) == close(
                (alone.rows[0].num_samples, alone.rows[0].low)
            )
    report = together(em.run_tcav, Model(), "net.1", CONCEPTS, NEGATIVES, DataLoader(Stream(), 4), targets=[0])
    assert report.rows[0].num_samples == (Y == 0).sum()
    one_hot = torch.eye(36).view(-1, 1, 6, 6)[RANK : 12 * WORLD : WORLD]  # alike, but not the same
    assert together(em.evaluate, Model(), one_hot, METRICS, target="prediction").rows[0].num_samples == 12 * WORLD


def failures():
    """Whatever goes wrong on the last rank, the first raises too, long before its own data ends."""

    def slowly():
        for row in range(600):
            time.sleep(0.1)
            yield X[row % 20 :][:2], Y[:2]

    def breaking():
        yield X[:2], Y[:2]
        raise OSError("a bad sector")

    is_last, start = RANK == WORLD - 1, time.monotonic()
    for data, options, message in [
        (breaking(), {}, "a bad sector"),
        ((X, Y[:5]), {}, "give one each"),
        ([(X[:2], Y[:2]), "no batch"], {}, "Cannot tell the inputs"),
        ((X[..., :2], Y), {}, "Kernel size"),
        ((X, Y), {"groups": [None] * 23}, "may be missing"),
        ((X, Y), {"alpha": 2}, "alpha"),
    ]:
        with pytest.raises(Exception, match=message):
            together(em.evaluate, Model(), data if is_last else slowly(), METRICS, **options if is_last else {})
    concept = "missing.pt" if is_last else CONCEPTS["busy"]
    with pytest.raises(Exception, match=r"missing\.pt"):
        together(em.run_tcav, Model(), "net.1", {"a": concept}, NEGATIVES, (X, Y), targets=[0])
    with pytest.raises(Exception, match="n_concepts"):
        together(em.discover_concepts, Model(), "net.1", (X, Y), target=0, n_concepts=0 if is_last else 2)
    assert time.monotonic() - start < 40


def sharded_examples():
    data, options = (share(X), share(Y)), {"targets": [0, 1], "impact": True}
    own = {name: share(x) for name, x in CONCEPTS.items()}
    for concepts, negatives in ((own, NEGATIVES), (CONCEPTS, torch.cat([NEGATIVES[:20], NEGATIVES[RANK, None]]))):
        with pytest.raises(ValueError, match="differs between the ranks"):
            together(em.run_tcav, Model(), "net.1", concepts, negatives, data, batch_size=8, **options)

    def concepts(cut):
        table = em.concepts_from_labels(
            cut(X), cut(X[:, 0, 0, 0] > 0), within=cut(Y % 2), groups=cut(torch.arange(23) // 2)
        )
        return {"bright": em.Concept(cut(CONCEPTS["bright"]), groups=cut(torch.arange(18) % 9)), **table}

    for pool in (None, "mean"):
        found = together(
            em.run_tcav,
            Model(),
            "net.1",
            concepts(share),
            share(NEGATIVES),
            data,
            sharded_examples=True,
            pool=pool,
            **options,
        )
        wanted = em.run_tcav(Model(), "net.1", concepts(torch.clone), NEGATIVES, (X, Y), pool=pool, **options)
        assert_same_report(found, wanted)


def discovery():
    options = {"target": 0, "n_concepts": 3}
    alone = em.discover_concepts(Model(), "net.2", (X, Y), progress=False, **options)
    for data in ((share(X), share(Y)), (X, Y), (X, Y) if RANK else []):
        found = together(em.discover_concepts, Model(), "net.2", data, **options)
        torch.testing.assert_close((found.cavs.vectors, found.importance), (alone.cavs.vectors, alone.importance))
    few, everyones = (
        together(em.discover_concepts, Model(), "net.2", share(X), max_positions=99, **options),
        [0] * WORLD,
    )
    dist.all_gather_object(everyones, few.cavs.vectors.tolist())
    assert everyones == everyones[:1] * WORLD


def fully_sharded():
    """With shards of very different lengths."""
    mine = torch.arange(23).tensor_split([3, 5][: WORLD - 1])[RANK]
    metrics = [*METRICS, em.SingleDeletion(segments=3)]
    alone = em.evaluate(Model().net, (X, Y), metrics, progress=False)
    wanted = em.run_tcav(Model().net, "1", CONCEPTS, NEGATIVES, (X, Y), targets=[0], progress=False)
    mesh = dist.device_mesh.init_device_mesh("cpu", (WORLD,))
    for model in (
        FullyShardedDataParallel(Model().net, device_id=torch.device("cpu")),
        fully_shard(Model().net, mesh=mesh),
    ):
        assert_same_table(together(em.evaluate, model, (X[mine], Y[mine]), metrics, batch_size=4), alone)
        found = together(em.run_tcav, model, "1", CONCEPTS, NEGATIVES, (X[mine], Y[mine]), targets=[0], batch_size=4)
        assert found.rows[0].score == close(wanted.rows[0].score)
        with pytest.raises((ValueError, RuntimeError), match="has no batch"):
            together(em.evaluate, model, (X, Y) if RANK else [], METRICS)


def hugging_face_trainer():
    from tests.support.hugging_face import attach, expected, trainer

    plain = trainer(ddp_backend="gloo")
    plain.train()
    run = trainer(ddp_backend="gloo")
    sparseness, _, study = attach(run)
    run.train()
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    found, wanted = run.evaluate(), expected(run.model)
    assert {key: found[key] for key in wanted} == close(wanted, 1e-5)
    assert [row.num_samples for row in study.report.rows] == [11, 10]
    assert 0 < sparseness.metrics["sparseness"].num_scored < 21


def _check_sharded_trainer(kind, whole_weights, **options):
    """Accelerate shards only on accelerators, unless it is handed a state that says so."""
    from tests.support.hugging_face import attach, expected, model, trainer

    weights = []
    for measures in (False, True):
        AcceleratorState._reset_state(reset_partial_state=True)
        vars(PartialState(cpu=True)).update(distributed_type=kind, device=torch.device("cpu"))
        run = trainer(use_cpu=False, accelerator_config={"use_configured_state": True}, **copy.deepcopy(options))
        if measures:
            attach(run)
        run.train()
        assert is_sharded(run.model) or options["deepspeed"]["zero_optimization"]["stage"] < 3
        weights.append(whole_weights(run.model))
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    (whole := model()).load_state_dict(weights[0])
    found, wanted = next(x for x in reversed(run.state.log_history) if "eval_loss" in x), expected(whole)
    assert {key: found[key] for key in wanted} == close(wanted, 1e-5)


def hugging_face_deepspeed(stage):
    from deepspeed.runtime.zero import GatheredParameters

    def whole_weights(net):
        with GatheredParameters(list(net.parameters())):
            return {name: x.clone() for name, x in net.state_dict().items()}

    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    _check_sharded_trainer(DistributedType.DEEPSPEED, whole_weights, deepspeed=config)


def hugging_face_fsdp(version):
    def whole_weights(net):
        return get_model_state_dict(net, options=StateDictOptions(full_state_dict=True))

    config = {"version": version, "cpu_ram_efficient_loading": False, "sync_module_states": False}
    config |= {"transformer_layer_cls_to_wrap": ["BertLayer"], "use_orig_params": True}
    _check_sharded_trainer(DistributedType.MULTI_GPU, whole_weights, fsdp=True, fsdp_config=config)


def losses_and_edits():
    def loss(net, rows):
        x, y = X[rows], Y[rows]
        maps = em.explain(net, x, "grad_cam", target=y, create_graph=True)
        penalty = em.concept_penalty(net, "1", torch.eye(80)[:2] + 1, x, y)
        return torch.nn.functional.cross_entropy(net(x), y) + maps.square().mean() + penalty

    alone, net = Model().net.eval(), torch.nn.parallel.DistributedDataParallel(Model().net.eval())
    for start in (0, 6):  # the second step uses what the first has learned
        loss(alone, torch.arange(start, start + 6)).backward()
        loss(net, share(torch.arange(start, start + 6))).backward()
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (net, alone)))

    metric = em.EditEffect(lambda x: x + torch.randn_like(x))
    found = together(em.evaluate, net, (share(X), share(Y)), metric)
    assert_same_table(found, em.evaluate(alone, (X, Y), metric, progress=False), ["model"])


def deepspeed(stage):
    from deepspeed.runtime.zero import GatheredParameters

    def trained(measures):
        config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": 4}
        plugin = DeepSpeedPlugin(hf_ds_config={**config, "gradient_accumulation_steps": 2})
        accelerator, net = Accelerator(deepspeed_plugin=None if measures else plugin), Model().net
        data = DataLoader(TensorDataset(X, Y), 4)
        engine, _, data = accelerator.prepare(net, torch.optim.Adam(net.parameters(), 0.01), data)
        assert type(engine).__name__ == "DeepSpeedEngine"
        torch.manual_seed(0)
        for x, y in [*data] * 2:
            accelerator.backward(torch.nn.functional.cross_entropy(engine(x), y))
            if measures:
                plain = Model().net
                with GatheredParameters(list(net.parameters())):
                    plain.load_state_dict(net.state_dict())
                found = together(em.evaluate, engine, data, METRICS, ["saliency", "integrated_gradients"])
                alone = em.evaluate(plain, (X, Y), METRICS, progress=False).scores["saliency"]["sparseness"]
                assert len(found.scores["saliency"]["sparseness"]) == 23
                torch.testing.assert_close(
                    found.scores["saliency"]["sparseness"][4 * RANK :][:4], alone[4 * RANK :][:4]
                )
        with GatheredParameters(list(net.parameters())):
            return {name: x.clone() for name, x in net.state_dict().items()}

    torch.testing.assert_close(trained(measures=False), trained(measures=True), rtol=0, atol=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    RANK, WORLD = dist.get_rank(), dist.get_world_size()
    for scenario in sys.argv[1:]:
        name, *arguments = scenario.split("=")
        globals()[name](*map(int, arguments))
        Path(f"{scenario}.{RANK}").touch()
    dist.destroy_process_group()
