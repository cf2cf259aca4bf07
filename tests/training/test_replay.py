"""What a CUDA graph asks of a training step, checked without a GPU.

A trace by `make_fx` is like a graph: it repeats tensor operations and no Python. It also refuses a
step that reads a tensor's value, which on a GPU would make the host wait.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fedsap_app.config.registry import load_method
from fedsap_app.training import descent
from tests.support import FROM_SCRATCH, checkpoint, models, same, small_run

RUN = {"clients": 1, "rounds": 2, "eval-every": 2, "data.labelled": 0.5, "data.shots": 24}
RUN |= {"semi.start": 1, "train.augment": "shift", "fedtgp.server-epochs": 1}
RUN |= {"label-free.fine-tune-epochs": 0}
SIZED_BY_VALUES = ("nonzero", "bincount", "unique", "masked_select", "repeat_interleave")


def tracing(traces, replay):
    @contextmanager
    def replaying(step, device):
        shapes, traced = [], []

        def run(draw):
            shapes.append([part.shape for part in draw])
            if len(shapes) == 1 or shapes[-1] != shapes[0] or (traced and not replay):
                return step(draw)
            if traced:
                with torch.no_grad():
                    return traced[0](*draw)
            outputs = []
            traced.append(make_fx(lambda *parts: outputs.extend(step(parts)) or outputs)(*draw))
            traces.extend(traced)
            return outputs

        yield run

    return replaying


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_a_step_reads_no_value_and_a_replay_of_it_trains_alike(tmp_path, monkeypatch, method):
    plain, traces = small_run(tmp_path / "plain", RUN | {"method": method}), []
    monkeypatch.setattr(descent, "replaying", tracing(traces, load_method(method).replayable))
    monkeypatch.setattr(load_method(method), "replayable", True)
    replayed = small_run(tmp_path / "replayed", RUN | {"method": method, "train.graphs": True})
    assert len(traces) >= 2
    for node in (node for trace in traces for node in trace.graph.nodes):
        assert not any(name in str(node.target) for name in SIZED_BY_VALUES)
        if node.target is torch.ops.aten.index.Tensor:
            assert all(i is None or i.meta["val"].dtype != torch.bool for i in node.args[1])
    ours, theirs = (models(run.folder) | checkpoint(run.folder) for run in (replayed, plain))
    assert same(ours, theirs)
