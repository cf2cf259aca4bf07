"""`compare`: tune on the first seed's validation images, then run every seed."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fedsap_app.common.errors import InputError, RunError, suggest
from fedsap_app.common.events import OnRound
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import MODEL
from fedsap_app.config.loading import Overrides, as_text, load_settings, load_study
from fedsap_app.config.plugins import is_import_path, look_in_working_directory
from fedsap_app.config.registry import METHODS
from fedsap_app.config.schema import Settings
from fedsap_app.evaluation.scores import RULES
from fedsap_app.federation.engines.display import Display
from fedsap_app.federation.engines.preflight import check_run
from fedsap_app.report.subject import COMPARISON, PROBE, Comparison, Entry, figure, rule_for
from fedsap_app.runs.folder import RunFolder, new_run_name
from fedsap_app.runs.resolving import resolve
from fedsap_app.study.plan import Axes, Cell, Trial, plan, run_name
from fedsap_app.study.pool import RunPool


def compare(
    config: str | Path | Settings | None = None,
    overrides: Overrides = (),
    *,
    methods: Sequence[str | type] = (),
    seeds: int | None = None,
    vary: Axes | None = None,
    tune: Axes | None = None,
    rule: str | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Path:
    """Run `methods` and `local` on `seeds` seeds, write a report, and return its folder.

    `vary` and `tune` map settings to values: each of the first gets a row, and the best of the
    second is taken. What is not given comes from the `compare` section of `config`, or is 3 seeds
    and the head as `rule`. `on_round` is as for `run`, with a run's name before each figure's.
    Raises `InputError` for an impossible run. If some fail, it reports the rest and then raises
    `RunError`.

        compare("digits", methods=["fedsap", "fedproto"], tune={"train.lr": ["0.01", "0.03"]})
    """
    study = load_study(config)
    methods, seeds, rule = methods or study.methods, seeds or study.seeds, rule or study.rule
    vary, tune = {**study.vary, **(vary or {})}, {**study.tune, **(tune or {})}
    if not methods:
        raise InputError("There is nothing to compare. Add --methods fedsap,fedproto, say.")
    if (rule := rule.replace("-", "_")) not in (known := (MODEL, *RULES, PROBE)):
        raise InputError(f"Unknown rule {rule!r}. {suggest(rule, known)}")
    names = [name.lower() if name.lower() in METHODS else name for name in as_text([*methods])]
    for name in filter(is_import_path, names):
        look_in_working_directory(name)
    base = resolve(load_settings(config, overrides))
    root = Path(out or Path("runs") / new_run_name("comparison")).expanduser().resolve()
    if (root / COMPARISON).exists():
        with RunFolder(root).locked(wait=0):  # A live one is refused before the slow checks.
            pass
    if (
        root.exists()
        and not (root / COMPARISON).exists()
        and (root.is_file() or any(root.iterdir()))
    ):
        raise InputError(f"{root} exists and is not a comparison. Choose another --out.")
    with Display(quiet, on_round) as display, ExitStack() as held:
        cells = _checked(plan(base, names, seeds, vary, tune, study.trials))
        trials = [trial.runs[0] for cell in cells for trial in cell.trials]
        planned = [*trials, *(run for cell in cells for run in cell.trials[0].runs)]
        rounds = {run_name(run): run.num_rounds for run in planned}
        if not (root / COMPARISON).exists():
            write_atomically(root / COMPARISON, Comparison(rule=rule).model_dump_json())
        held.enter_context(RunFolder(root).locked(wait=0))
        display.show(f"{len(rounds)} runs in {root}")
        pool = RunPool(root / "runs", display, sum(rounds.values()))
        pool.run([*trials, *(run for c in cells if len(c.trials) == 1 for run in c.trials[0].runs)])
        chosen = [max(cell.trials, key=lambda trial: _merit(trial, pool, rule)) for cell in cells]
        pool.run([run for trial in chosen for run in trial.runs])
        entries = [
            Entry(
                method=cell.method,
                varied=cell.varied,
                tuned=trial.tuned,
                trials=len(cell.trials),
                runs=[f"runs/{pool.folder(run).path.name}" for run in trial.runs],
            )
            for cell, trial in zip(cells, chosen, strict=True)
        ]
        result = Comparison(rule=rule, entries=entries, failures=pool.failures)
        write_atomically(root / COMPARISON, result.model_dump_json(indent=1))
        display.status("Drawing the report")
        from fedsap_app.report.page import write_report

        page = write_report(root)
        for line in [
            "",
            *(root / "results.md").read_text("utf-8").splitlines(),
            "",
            f"Report: {page}",
        ]:
            display.show(line)
    if pool.failures:
        raise RunError(f"{len(pool.failures)} runs failed. The same command tries them again.")
    return root


def _checked(cells: list[Cell]) -> list[Cell]:
    """Refuse a study with an impossible run before any starts, and settle each run's clients."""
    clients: dict[str, int | None] = {}
    for runs in (trial.runs for cell in cells for trial in cell.trials):
        for index, run in enumerate(map(resolve, runs)):
            key = run.model_dump_json(
                include={"method", "seed", "clients", "data", "model", "device", "custom"}
            )
            if key not in clients:
                clients[key] = check_run(run, Display(quiet=True)).clients
            runs[index] = run.model_copy(update={"clients": clients[key]})
    return cells


def _merit(trial: Trial, pool: RunPool, rule: str) -> float:
    folder = pool.folder(trial.runs[0])
    if not folder.summary.exists():
        return -1.0
    summary = folder.read_summary()
    return figure(summary, rule_for(summary, rule), "validation") or 0.0
