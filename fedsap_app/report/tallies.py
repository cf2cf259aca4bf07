"""What clients counted under `count/WHAT/CHOICE`, round by round, from each method's first seed."""

import re
from collections.abc import Iterator

from matplotlib.ticker import MaxNLocator

from fedsap_app.report.chart import Chart, colour
from fedsap_app.report.lettering import shown
from fedsap_app.report.subject import Subject


def tally_charts(subject: Subject) -> Iterator[Chart]:
    tallies: dict[str, dict[str, dict[tuple[str, int], float]]] = {}
    for group in subject.distinct:
        for row in group.metrics[0]:
            for key, count in row["train"].items():
                if found := re.fullmatch(r"count/(\w+)/(.+)", key):
                    cells = tallies.setdefault(found[1], {}).setdefault(group.label, {})
                    cells[found[2], row["round"]] = count
    for what, runs in tallies.items():
        chart = Chart(what, f"{what.capitalize()} by round", "The sum over each round's clients.")
        choices = sorted({choice for cells in runs.values() for choice, _ in cells})
        for axes, (label, cells) in zip(chart.panels(len(runs)), runs.items(), strict=True):
            below = dict.fromkeys(sorted({number for _, number in cells}), 0.0)
            for index, choice in enumerate(choices):
                counts = [cells.get((choice, number), 0) for number in below]
                bottom = list(below.values())
                axes.bar(
                    list(below), counts, bottom=bottom, color=colour(index), label=shown(choice)
                )
                for number, count in zip(below, counts, strict=True):
                    below[number] += count
                    chart.numbers.append(
                        {"run": label, "round": number, "for": choice, what: count}
                    )
            axes.set(title=shown(label, 80), xlabel="round", ylabel=what)
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        chart.legend()
        yield chart
