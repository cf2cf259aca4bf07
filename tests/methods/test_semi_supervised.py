import json
import math
import random

import pytest
import torch

import fedsap_app
from fedsap_app import InputError
from fedsap_app.data.table import UNLABELLED
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.prototypes.losses import pseudo_label_loss, pseudo_labels
from fedsap_app.results.folder import RunFolder
from tests.support import SMALL, FaultyGrid, models, same, site_node, small_run, write_class

SEMI = {"data.labelled": 0.25, "data.shots": 24, "rounds": 4, "train.epochs": 2}


def test_pseudo_labels_by_hand():
    prototypes = torch.tensor([[2.0, 0], [0, 5], [-1, 0]])
    features = torch.tensor([[3.0, 4], [1, 1], [-1, 0]])
    held = torch.tensor([True, True, False])
    # The first image's cosines are 0.6 and 0.8, so at scale 10 it is σ(2) = 0.881 sure.
    assert pseudo_labels(features, prototypes, held, 10, 0.88).tolist() == [1, -1, 1]
    assert pseudo_labels(features, prototypes, held, 10, 0.89).tolist() == [-1, -1, 1]
    assert pseudo_labels(features, prototypes, held | True, 10, 0.89).tolist() == [-1, -1, 2]
    only_one = torch.tensor([True, False, False])
    assert pseudo_labels(features, prototypes, only_one, 10, 0).tolist() == [-1] * 3


def test_a_rejected_image_adds_zero_and_counts_in_the_batch():
    logits = torch.tensor([[0.0, math.log(3)], [5, -5]])
    assert float(pseudo_label_loss(logits, torch.tensor([0, -1]))) == pytest.approx(math.log(4) / 2)


@pytest.mark.parametrize("method", ["fedsap", "fedproto"])
def test_scrambling_the_hidden_labels_changes_no_weight(tmp_path, method):
    def scramble(grid, site, server_round, message):
        if server_round == 1:
            path = tmp_path / "scrambled" / "state" / site / "share.json"
            share, draw = json.loads(path.read_text()), random.Random(0)
            for row, split in enumerate(share["splits"]):
                if split == UNLABELLED:
                    share["labels"][row] = draw.choice(list(share["classes"]))
            path.write_text(json.dumps(share))

    overrides = SEMI | {"method": method, "semi.threshold": 0.6}
    true = FaultyGrid(simulated_nodes(3)).serve(tmp_path / "true", overrides)
    scrambled = FaultyGrid(simulated_nodes(3), scramble).serve(tmp_path / "scrambled", overrides)
    assert same(models(true), models(scrambled))
    honest, fooled = (RunFolder(out).read_metrics()[-1]["train"] for out in (true, scrambled))
    assert honest["count/unlabelled"] == 3 * 3 * 18
    assert honest["count/accepted"] == fooled["count/accepted"] > 50
    assert honest["count/right"] > 0.6 * honest["count/accepted"] > 2 * fooled["count/right"]


def test_the_unlabelled_loss_has_its_own_schedule_and_at_zero_changes_nothing(tmp_path):
    schedule = SEMI | {"semi.start": 2, "semi.end": 4, "semi.weight": 3, "semi.threshold": 0.5}
    run = small_run(tmp_path / "semi", schedule | {"report": True})
    rows = RunFolder(run.folder).read_metrics()
    assert [row["loss_weights"]["unlabelled"] for row in rows] == [0, 0, 1.5, 3]
    assert ["count/accepted" in row["train"] for row in rows] == [False, False, True, True]
    assert rows[-1]["train"]["gradient/unlabelled"] > 0
    assert "Pseudo-labelling starts" in (run.folder / "report.html").read_text()
    assert (run.folder / "figures" / "pseudo-labels.pdf").exists()

    off = small_run(tmp_path / "off", schedule | {"semi.weight": 0})
    late = small_run(tmp_path / "late", schedule | {"semi.start": 9, "semi.end": 9})
    assert same(models(off.folder), models(late.folder))
    assert not same(models(off.folder), models(run.folder))

    small_run(tmp_path / "parts", schedule | {"rounds": 3, "fedsap.start": 1, "fedsap.end": 4})
    parts = fedsap_app.resume(tmp_path / "parts", ["rounds=4"], quiet=True)
    assert same(models(parts.folder), models(run.folder))


@pytest.mark.parametrize(("weight", "used"), [(0, False), (1, True)])
def test_the_log_says_whether_unlabelled_images_are_used(tmp_path, capsys, weight, used):
    fedsap_app.run(None, SMALL | SEMI | {"rounds": 2, "semi.weight": weight}, out=tmp_path / "run")
    said = capsys.readouterr().out
    assert ("get pseudo-labels" in said) == used
    assert ("unlabelled images unused" in said) != used


def test_hiding_labels_keeps_the_partition_and_says_when_more_stay():
    whole, hidden = (fedsap_app.inspect(None, {"data.labelled": share}) for share in (1, 0.25))
    for client, held in whole.counts.items():
        assert hidden.counts[client] == {name: (4, *cell[1:]) for name, cell in held.items()}
        assert hidden.unlabelled[client] == 3 * 12
    assert not hidden.warnings
    assert "leaves 19% labelled" in str(fedsap_app.inspect(None, {"data.labelled": 0.1}))


def test_real_sites_learn_from_an_unlabelled_folder_and_send_only_counts(sites, tmp_path):
    write_class(sites / "a" / "Unlabelled", 0, 10, start=100)
    write_class(sites / "a" / "Unlabelled" / "march", 1, 10, start=100)
    nodes = [site_node(tmp_path, name) for name in "abc"]
    out = RunFolder(FaultyGrid(nodes).serve(tmp_path / "run", {"clients": 3, "rounds": 4}))
    summary, last = out.read_summary(), out.read_metrics()[-1]["train"]
    assert summary["classes"] == ["one", "three", "two", "zero"]
    assert [site["unlabelled_images"] for site in summary["per_client"].values()] == [20, 0, 0]
    assert (last["count/unlabelled"], "count/right" in last) == (20, False)
    model, (listed,) = tmp_path / "state/a/latest", tmp_path.glob("state/a/2*/images.csv")
    assert fedsap_app.Classifier(model).evaluate(sites / "a", include_training=True).images == 90
    assert fedsap_app.Classifier(model).evaluate(listed, include_training=True).images == 90


@pytest.mark.parametrize(
    ("labelled", "unlabelled"),
    [
        ("{site}/{name}", "{site}/unlabelled"),
        ("{site}/train/{name}", "{site}/unlabeled"),
        ("{site}/train/{name}", "{site}/train/unlabelled/deeper"),
        ("train/{site}/{name}", "train/{site}/UNLABELLED"),
    ],
)
def test_where_the_unlabelled_folder_may_lie(tmp_path, labelled, unlabelled):
    for start, site in (0, "north"), (20, "south"):
        for digit in 0, 1:
            write_class(tmp_path / labelled.format(site=site, name=digit), digit, 10, start)
        write_class(tmp_path / unlabelled.format(site=site), 2, 5 + start // 10, start)
    census = fedsap_app.inspect(None, {"data.source": tmp_path, "data.partition": "auto"})
    assert census.unlabelled == {"north": 5, "south": 7}
    assert [list(held) for held in census.counts.values()] == [["0", "1"]] * 2
    assert not census.skipped


def test_unlabelled_images_of_a_held_out_patient_are_not_trained_on(tmp_path):
    write_class(tmp_path / "all", 0, 12)
    files = sorted((tmp_path / "all").iterdir())
    rows = [(f, "ab"[n % 2], f"p{n}", "train") for n, f in enumerate(files[:6])]
    rows += [(files[6], "a", "held", "test"), (files[7], "unlabelled", "held", "train")]
    rows += [(files[8], "unlabelled", "p0", "train"), (files[9], "Unlabeled", "", "train")]
    lines = ["path,label,group,split", *(",".join(map(str, row)) for row in rows)]
    (tmp_path / "list.csv").write_text("\n".join(lines))
    overrides = {"data.source": tmp_path / "list.csv", "data.partition": "auto"}
    census = fedsap_app.inspect(None, overrides)
    assert census.unlabelled == {"0": 2}
    assert "1 unlabelled images are left out" in str(census)


def test_a_method_that_needs_labels_says_so(tmp_path):
    write_class(tmp_path / "data" / "unlabelled", 0, 10)
    with pytest.raises(InputError, match=r"no labelled image.*method=ssd"):
        small_run(tmp_path / "run", {"data.source": tmp_path / "data"})
