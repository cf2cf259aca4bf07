"""How the clients voted for a personal layer, from each method's first seed."""

from matplotlib.ticker import MaxNLocator

from fedsap_app.report.chart import Chart, colour
from fedsap_app.report.subject import Subject


def votes_chart(subject: Subject) -> Chart:
    chart = Chart(
        "votes",
        "Votes for the personal layer",
        "Each sampled client has one vote a round. The layer that wins most rounds stays personal.",
    )
    findings = [(g, next(iter(g.summaries.values())).get("findings", {})) for g in subject.distinct]
    voted = [(group, found) for group, found in findings if found.get("rounds_won")]
    for axes, (group, found) in zip(chart.panels(len(voted)) if voted else [], voted, strict=True):
        rows = [
            r for r in group.metrics[0] if any(k.startswith("count/votes/") for k in r["train"])
        ]
        rounds, below = [row["round"] for row in rows], [0.0] * len(rows)
        for index, layer in enumerate(found["rounds_won"]):
            votes = [row["train"].get(f"count/votes/{layer}", 0) for row in rows]
            axes.bar(rounds, votes, bottom=below, color=colour(index), label=layer)
            below = [sum(pair) for pair in zip(below, votes, strict=True)]
            chart.numbers += [
                {"run": group.label, "round": number, "layer": layer, "votes": count}
                for number, count in zip(rounds, votes, strict=True)
            ]
        title = f"{group.label} chose {found['personal_layer'] or 'none yet'}"
        axes.set(title=title, xlabel="round", ylabel="clients")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if voted:
        chart.legend()
    return chart
