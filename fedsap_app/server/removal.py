"""Taking sites that the operator removed out of a run."""

from collections.abc import Collection

from fedsap_app.common.errors import RunError, listing
from fedsap_app.config.schema import Settings
from fedsap_app.config.traits import Traits
from fedsap_app.protocol.events import say, warn
from fedsap_app.runs.folder import new_run_name
from fedsap_app.runs.progress import Progress


def without_sites(
    progress: Progress, settings: Settings, traits: Traits, names: Collection[str]
) -> tuple[Progress, Settings]:
    """The run as it goes on, which is at round 0 if it has to start over.

    Behind a frozen encoder it does: with the features cached that costs little, and unlike
    subtracting, it is exact under every method.
    """
    members = {name: member for name, member in progress.members.items() if name not in names}
    if not any(member.learns for member in members.values()):
        raise RunError(f"Every site of this run was removed: {listing(names)}. Start a new run.")
    is_masked = settings.privacy.secure_sum and not traits.sends_nothing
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
    if progress.can_start_over(settings):
        say(f"Starting over without {listing(names)}, so that the models hold nothing of it.")
        # Sites put an upload in one total of a run only, unless each has added the whole noise.
        is_new = is_masked and not settings.privacy.epsilon
        fresh = Progress(
            experiment=new_run_name(settings.method) if is_new else progress.experiment,
            method=progress.method,
            revision=traits.revision,
            members=members,
            exposure=progress.exposure,
        )
        return fresh, settings
    removed = [*dict.fromkeys([*progress.removed, *names])]
    snapshots = {name: each for name, each in progress.snapshots.items() if name not in names}
    changes = {"members": members, "snapshots": snapshots, "score_counts": None}
    progress = progress.model_copy(update=changes | {"removed": removed, "purged": len(removed)})
    if is_masked and traits.shares_class_statistics and progress.round == settings.num_rounds:
        say("One more round brings the other sites' prototypes anew.")
        settings = settings.model_copy(update={"rounds": progress.round + 1})
    return progress, settings


def warn_of_traces(progress: Progress) -> None:
    if progress.removed:
        warn(
            f"This run goes on without {listing(progress.removed)}, but its models have learned "
            "from there. For models that hold nothing of it, a fresh run is needed."
        )
