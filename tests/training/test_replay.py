"""CUDA graphs, checked without a GPU.

A trace by `make_fx` is like a graph: it repeats tensor operations on the tensors that it was made
with, and no Python. It also refuses a step that reads a tensor's value, which on a GPU would make
the host wait.
"""

import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fedsap_app
from fedsap_app import FedProto
from fedsap_app.training import graphs, step
from tests.support import (
    FROM_SCRATCH,
    SMALL,
    checkpoint,
    close,
    models,
    same,
    small_run,
    write_class,
)

RUN = {"clients": 1, "rounds": 2, "eval-every": 2, "data.labelled": 0.5, "data.shots": 24}
RUN |= {"semi.start": 1, "train.augment": "shift", "fedtgp.server-epochs": 1}
RUN |= {"label-free.fine-tune-epochs": 0, "data.common-per-class": 2}
PLAIN = {"train.graphs": False}
WITHOUT_GRAPHS = {"fedprox", "moon", "fedcmd", "fedmps"}
WITHOUT_GRAPHS |= {"ssd", "fedalignuniform", "fedsimclr", "feddecorr"}
SIZED_BY_VALUES = ("nonzero", "bincount", "unique", "masked_select", "repeat_interleave")


@pytest.fixture
def traces(monkeypatch):
    """Each counts its `replays`."""
    made = []

    def record(work, device):
        made.append(trace := make_fx(work)())
        trace.replays = 0

        @torch.no_grad()
        def repeat():
            trace.replays += 1
            return trace()

        return repeat

    monkeypatch.setitem(graphs.RECORDERS, "cpu", record)
    yield made
    graphs.kept.clear()
    step.given_up.clear()


def state(run):
    return models(run.folder) | checkpoint(run.folder)


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_a_step_reads_no_value_and_a_replay_of_it_trains_alike(tmp_path, traces, method):
    plain = small_run(tmp_path / "plain", RUN | PLAIN | {"method": method})
    assert not traces
    replayed = small_run(tmp_path / "replayed", RUN | {"method": method})
    assert bool(traces) == (method not in WITHOUT_GRAPHS) and not step.given_up
    for node in (node for trace in traces for node in trace.graph.nodes):
        assert not any(name in str(node.target) for name in SIZED_BY_VALUES)
        if node.target is torch.ops.aten.index.Tensor:
            assert all(i is None or i.meta["val"].dtype != torch.bool for i in node.args[1])
    assert same(state(replayed), state(plain))


@pytest.mark.parametrize(
    "overrides",
    [{}, {"together": 2}, {"model.name": "cnn"}, {"train.optimizer": "adamw", "train.lr": 1e-4}],
    ids=str,
)
def test_one_graph_serves_every_client_and_round(tmp_path, traces, overrides):
    """Though the bank, the weight of alignment and the learning rate all change."""
    overrides = overrides | {"fedsap.start": 0, "train.schedule": "cosine", "rounds": 4}
    plain = small_run(tmp_path / "plain", overrides | PLAIN)
    replayed = small_run(tmp_path / "replayed", overrides)
    # Each has six batches, of which the first is plain.
    assert [trace.replays for trace in traces] == [4 * 4 * 5 // overrides.get("together", 1)]
    assert close(state(replayed), state(plain), 1e-4)


@pytest.mark.parametrize("method", ["fedprox", "fedrep", "ditto"])
def test_no_graph_is_destroyed_while_another_may_be_replayed(tmp_path, traces, monkeypatch, method):
    """On CUDA that frees the cuBLAS workspace which the others replay with."""
    made, make = [], graphs.Graph.__init__

    def note(graph, *arguments):
        made.append(weakref.ref(graph))
        make(graph, *arguments)

    monkeypatch.setattr(graphs.Graph, "__init__", note)
    monkeypatch.setattr(graphs, "MOST_KEPT", 1)
    small_run(tmp_path / "run", {"method": method, "data.spread": 2, "rounds": 2})
    small_run(tmp_path / "other", {"rounds": 2})
    gc.collect()
    assert len(made) == 1 and made[0]() is not None


def test_a_graph_serves_parts_of_a_stack_that_overlap(tmp_path, traces):
    """The first two clients take some steps together, and the last two others."""
    for site, (name, count) in enumerate({"a": 35, "b": 28, "c": 12}.items()):
        for digit in 0, 1:
            share = (count + digit) // 2
            write_class(tmp_path / "data" / name / "train" / str(digit), digit, share, 40 * site)
            for number, split in enumerate(("val", "test")):
                start = 40 * site + 30 + 2 * number
                write_class(tmp_path / "data" / name / split / str(digit), digit, 2, start)
    overrides = {"data.source": tmp_path / "data", "data.partition": "natural", "clients": 3}
    overrides |= {"together": 3, "train.epochs": 5, "train.lr": 0.001, "alone": False}
    plain = small_run(tmp_path / "plain", overrides | PLAIN)
    assert [c["train_images"] for c in plain.summary["per_client"].values()] == [35, 28, 12]
    replayed = small_run(tmp_path / "replayed", overrides)
    assert traces and not step.given_up
    assert close(state(replayed), state(plain), 1e-5)


class Forgetful(FedProto.learner):
    def losses(self, batch):
        return {"alignment": self.round * batch.features.square().mean()}

    def loss_inputs(self):
        return ()


class BreaksItsPromise(FedProto):
    learner = Forgetful


def test_a_graph_that_gives_other_numbers_is_given_up_in_time(tmp_path, traces, capsys):
    overrides = {"method": BreaksItsPromise, "clients": 1}
    plain = small_run(tmp_path / "plain", overrides)
    assert not traces  # A plug-in gets graphs only on request.
    run = fedsap_app.run(None, SMALL | overrides | {"train.graphs": True}, out=tmp_path / "run")
    assert capsys.readouterr().out.count("the CUDA graph failed a check: it gave other") == 1
    assert traces and same(state(run), state(plain))


def test_a_step_that_cannot_be_recorded_trains_plainly(tmp_path, traces, monkeypatch, capsys):
    def fail(work, device):
        work()
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    monkeypatch.setitem(graphs.RECORDERS, "cpu", fail)
    run = fedsap_app.run(None, SMALL, out=tmp_path / "run")
    assert "check: operation not permitted when stream is capturing.\n" in capsys.readouterr().out
    assert same(state(run), state(small_run(tmp_path / "plain", PLAIN)))
