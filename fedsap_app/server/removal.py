"""Taking sites that the operator removed out of a run."""

from collections.abc import Collection

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.protocol.events import say, warn
from fedsap_app.runs.folder import new_run_name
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
    if not any(member.learns for member in members.values()):
        raise RunError(f"Every site of this run was removed: {listing(names)}. Start a new run.")
    settings = strategy.settings
    is_masked = settings.privacy.secure_sum and not strategy.sends_nothing
    if is_masked and sum(member.learns for member in members.values()) < 2:
        raise RunError(
            f"Without {listing(names)}, one site is left, and a secure sum needs two. Start a new "
            "run."
        )
    if (
        is_masked
        and progress.round
        and any(m.reliance.counts_on for m in progress.members.values())
    ):
        raise RunError(
            f"These sites shared their noise, so a second total would give away what "
            f"{listing(names)} sent. Start a new run, for which the sites need budget."
        )
    if state is None or progress.can_start_over(settings):
        say(f"Starting over without {listing(names)}, so that the models hold nothing of it.")
        # Sites put an upload in one total of a run only, unless each has added the whole noise.
        is_new = is_masked and not settings.privacy.epsilon
        strategy.folder.open_sum.unlink(missing_ok=True)
        strategy.progress = Progress(
            experiment=new_run_name(settings.method) if is_new else progress.experiment,
            method=progress.method,
            members=members,
            exposure=progress.exposure,
        )
        return None
    progress.members, progress.score_counts = members, None
    progress.removed += [name for name in names if name not in progress.removed]
    progress.purged = len(progress.removed)
    for name in names:
        progress.snapshots.pop(name, None)
        state = strategy.without_site(state, name)
    if is_masked and strategy.shares_class_statistics and progress.round == settings.num_rounds:
        say("One more round brings the other sites' prototypes anew.")
        strategy.settings = settings.model_copy(update={"rounds": progress.round + 1})
    return state


def warn_of_traces(progress: Progress) -> None:
    if progress.removed:
        warn(
            f"This run goes on without {listing(progress.removed)}, but its models have learned "
            "from there. For models that hold nothing of it, a fresh run is needed."
        )
