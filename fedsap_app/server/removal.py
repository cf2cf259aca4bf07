"""Taking sites that the operator removed out of a run."""

from collections.abc import Collection

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.protocol.events import say, warn
from fedsap_app.runs.progress import Progress
from fedsap_app.server.strategy import BaseStrategy


def without(
    strategy: BaseStrategy, state: Tensors | None, names: Collection[str]
) -> Tensors | None:
    """Change the run's progress, and return its state; None if it has to start over.

    Behind a frozen encoder it does: with the features cached that costs little, and unlike
    subtracting, it is exact under every method.
    """
    progress = strategy.progress
    members = {name: member for name, member in progress.members.items() if name not in names}
    if not members:
        raise RunError(f"Every site of this run was removed: {listing(names)}. Start a new run.")
    if state is None or progress.can_start_over(strategy.settings, len(members)):
        say(f"Starting over without {listing(names)}, so that the models hold nothing of it.")
        strategy.progress = Progress(
            experiment=progress.experiment, method=progress.method, members=members
        )
        return None
    progress.members = members
    progress.removed += [name for name in names if name not in progress.removed]
    for name in names:
        progress.snapshots.pop(name, None)
        state = strategy.forget(state, name)
    return state


def warn_of_traces(progress: Progress) -> None:
    if progress.removed:
        warn(
            f"This run goes on without {listing(progress.removed)}, but its models have learned "
            "from there. For models that hold nothing of it, a fresh run is needed."
        )
