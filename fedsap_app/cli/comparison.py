"""`compare`: tune on the first seed's validation images, then run every seed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedsap_app.cli.plan import Axes, Cell, Trial, plan, run_name
from fedsap_app.cli.pool import RunPool
from fedsap_app.common.errors import InputError, RunError, suggest
from fedsap_app.common.events import OnRound
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import MODEL
from fedsap_app.config.loading import (
    Overrides,
    Study,
    as_text,
    load_over_preset,
    load_settings,
    load_study,
)
from fedsap_app.config.plugins import is_import_path, look_in_working_directory
from fedsap_app.config.registry import METHODS
from fedsap_app.config.schema import Settings
from fedsap_app.federation.engines.api import check_run
from fedsap_app.federation.engines.display import Display
from fedsap_app.report.subject import COMPARISON, PRESET, PROBE, Comparison, Entry, figure, rule_for
from fedsap_app.results.folder import RunFolder, new_run_name
from fedsap_app.results.measures import RULES
from fedsap_app.results.run_config import resolve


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
    second is taken. `vary={"preset": [...]}` spans several presets or files. What is not given
    comes from the `compare` section of `config`, or is 3 seeds and the head as `rule`.
    `on_round` is as for `run`, with a run's name before each figure's.
    Raises `InputError` for an impossible run. If some fail, it reports the rest and then raises
    `RunError`.

        compare("digits", methods=["fedsap", "fedproto"], tune={"train.lr": ["0.01", "0.03"]})
    """
    study = _study(config, methods, seeds, vary, tune, rule)
    bases = _base_settings(config, overrides, study.vary.pop(PRESET, ()))
    root = _comparison_folder(out)
    with Display(quiet, on_round) as display:
        cells = _checked(_cells(bases, study))
        if not (root / COMPARISON).exists():
            write_atomically(root / COMPARISON, Comparison(rule=study.rule).model_dump_json())
        with RunFolder(root).locked(wait=0):
            result = _run_cells(cells, study.rule, root, display)
            write_atomically(root / COMPARISON, result.model_dump_json(indent=1))
            _show_report(root, display)
    if result.failures:
        raise RunError(f"{len(result.failures)} runs failed. The same command tries them again.")
    return root


def _study(
    config: str | Path | Settings | None,
    methods: Sequence[str | type],
    seeds: int | None,
    vary: Axes | None,
    tune: Axes | None,
    rule: str | None,
) -> Study:
    """The `compare` section of `config`, with the arguments that were given in its place."""
    study = load_study(config)
    names = as_text([*(methods or study.methods)])
    if not names:
        raise InputError("There is nothing to compare. Add --methods fedsap,fedproto, say.")
    for name in filter(is_import_path, names):
        look_in_working_directory(name)
    rule = (rule or study.rule).replace("-", "_")
    known = MODEL, *RULES, PROBE
    if rule not in known:
        raise InputError(f"Unknown rule {rule!r}. {suggest(rule, known)}")
    given = {
        "methods": [name.lower() if name.lower() in METHODS else name for name in names],
        "seeds": seeds or study.seeds,
        "vary": {**study.vary, **(vary or {})},
        "tune": {**study.tune, **(tune or {})},
        "rule": rule,
    }
    return study.model_copy(update=given)


def _base_settings(
    config: str | Path | Settings | None, overrides: Overrides, presets: Sequence[str]
) -> dict[str | None, Settings]:
    """The settings under each varied preset, or under None if presets are not varied."""
    if not presets:
        return {None: resolve(load_settings(config, overrides))}
    if isinstance(config, Settings):
        raise InputError("Complete settings leave a preset nothing to set. Give overrides instead.")
    return {name: resolve(load_over_preset(name, config, overrides)) for name in presets}


def _cells(bases: dict[str | None, Settings], study: Study) -> list[Cell]:
    cells = []
    for preset, base in bases.items():
        named = {PRESET: preset} if preset else {}
        for cell in plan(base, study.methods, study.seeds, study.vary, study.tune, study.trials):
            cells.append(replace(cell, varied=named | cell.varied))
    return cells


def _comparison_folder(out: str | Path | None) -> Path:
    root = Path(out or Path("runs") / new_run_name("comparison")).expanduser().resolve()
    if (root / COMPARISON).exists():
        with RunFolder(root).locked(wait=0):  # A live one is refused before the slow checks.
            pass
    elif root.exists() and (root.is_file() or any(root.iterdir())):
        raise InputError(f"{root} exists and is not a comparison. Choose another --out.")
    return root


def _run_cells(cells: list[Cell], rule: str, root: Path, display: Display) -> Comparison:
    """Run every trial's first seed, and then the other seeds of each cell's best trial."""
    first_seeds = [trial.runs[0] for cell in cells for trial in cell.trials]
    planned = [*first_seeds, *(run for cell in cells for run in cell.trials[0].runs)]
    rounds = {run_name(run): run.num_rounds for run in planned}
    display.show(f"{len(rounds)} runs in {root}")
    pool = RunPool(root / "runs", display, sum(rounds.values()))
    untuned = [run for cell in cells if len(cell.trials) == 1 for run in cell.trials[0].runs]
    pool.run([*first_seeds, *untuned])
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
    return Comparison(rule=rule, entries=entries, failures=pool.failures)


def _show_report(root: Path, display: Display) -> None:
    display.status("Drawing the report")
    from fedsap_app.report.page import write_report

    page = write_report(root)
    table = (root / "results.md").read_text("utf-8").splitlines()
    for line in ["", *table, "", f"Report: {page}"]:
        display.show(line)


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
