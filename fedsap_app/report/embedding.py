"""t-SNE of simulated clients' features, with the prototypes, at several rounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.tensors import load_tensors
from fedsap_app.report.chart import Chart, colour, shown
from fedsap_app.report.subject import Group, Subject
from fedsap_app.results.migrations.early_files import state_predates_checksums

MOST_METHODS, MOST_ROUNDS, FEWEST_POINTS = 4, 3, 10
DOT: Any = {"s": 9, "linewidths": 0}
STAR: Any = {"s": 130, "marker": "*", "edgecolors": "black", "zorder": 3}


def embedding_chart(subject: Subject, wanted: Sequence[int] = ()) -> Chart:
    """A row of panels for each method, at the `wanted` rounds or at three spread over the run."""
    chart = Chart(
        "tsne",
        "Features and prototypes",
        "t-SNE of test images, each seen through its own client's model, for the first seed. Stars "
        "are prototypes. Where one colour forms one cluster, clients agree on that class. Each "
        "panel is laid out by itself, so positions do not carry over.",
    )
    rows: list[tuple[Group, list[int]]] = []
    for group in subject.distinct:
        if len(rows) < MOST_METHODS and (kept := _kept_rounds(group)):
            rows.append((group, _shown_rounds(kept, wanted)))
    if not rows:
        return chart
    from sklearn.manifold import TSNE

    columns = max(len(rounds) for _, rounds in rows)
    panels = chart.panels(len(rows) * columns, columns, height=3.0 if columns > 1 else 5.0)
    for axes in panels:
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.85")
    for row, (group, rounds) in enumerate(rows):
        classes = group.first.read_summary()["classes"]
        for axes, number in zip(panels[row * columns :], rounds, strict=False):
            points, labels, is_star = _points(group, number)
            if len(points) < FEWEST_POINTS or not points.std(0).any():
                continue
            tsne = TSNE(perplexity=min(30, len(points) // 3), max_iter=500, random_state=0)
            with threadpool_limits(1):  # On a busy machine its threads only wait for each other.
                places = tsne.fit_transform(points)
            for label in np.unique(labels):
                own = labels == label
                tint = colour(label)
                name = shown(classes[label]) if len(classes) <= 20 else None
                axes.scatter(*places[own & ~is_star].T, color=tint, label=name, **DOT)
                axes.scatter(*places[own & is_star].T, color=tint, **STAR)
            axes.set_title(f"{group.title}, round {number}")
            panel = {"run": group.label, "round": number}
            chart.numbers += [
                panel | {"class": classes[c], "prototype": star, "x": x, "y": y}
                for c, star, (x, y) in zip(labels, is_star.tolist(), places.tolist(), strict=True)
            ]
    chart.legend()
    return chart


def check_rounds(subject: Subject, wanted: Sequence[int]) -> None:
    """Refuse a wanted round of which no run kept features."""
    if not wanted:
        return
    kept = sorted({number for group in subject.distinct for number in _kept_rounds(group)})
    if missing := sorted(set(wanted) - set(kept)):
        raise InputError(
            f"{subject.folder} kept no features of round {missing[0]}. A simulation keeps them at "
            "the first evaluation after each tenth of its rounds. Choose from: "
            f"{listing(map(str, kept), 20) or 'none'}."
        )


def _kept_rounds(group: Group) -> list[int]:
    return sorted({int(path.stem) for path in group.first.path.glob("state/*/features/[0-9]*")})


def _shown_rounds(kept: list[int], wanted: Sequence[int]) -> list[int]:
    if wanted:
        return [number for number in kept if number in wanted]
    picks = np.linspace(0, len(kept) - 1, min(len(kept), MOST_ROUNDS))
    return [kept[round(pick)] for pick in picks]


def _points(group: Group, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    paths = sorted(group.first.path.glob(f"state/*/features/{number}.safetensors"))
    loaded = (load_tensors(path, not state_predates_checksums(path.parents[1])) for path in paths)
    samples = [{name: tensor.numpy() for name, tensor in each.items()} for each in loaded]
    # Clients that share nothing can end with features of different widths.
    samples = [s for s in samples if s["features"].shape[1] == samples[0]["features"].shape[1]]
    points, labels = ([sample[key] for sample in samples] for key in ("features", "labels"))
    images = sum(map(len, labels))
    if "present" in samples[0]:
        points.append(samples[0]["prototypes"][samples[0]["present"]])
        labels.append(np.flatnonzero(samples[0]["present"]))
    every = np.concatenate(labels)
    return np.concatenate(points), every, np.arange(len(every)) >= images
