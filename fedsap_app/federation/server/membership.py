"""Which sites belong to a deployed federation, and taking those that were removed out of a run.

A site's name belongs to its key: the one in the server's `keys/NAME.pub`.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key, load_ssh_public_key
from flwr.serverapp import Grid

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.events import say, warn
from fedsap_app.common.names import KEY_FILES, KEYS_VARIABLE, REMOVED_KEYS, tidy
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.results.folder import new_run_name
from fedsap_app.results.progress import Profile, Progress


def server_folder() -> Path | None:
    """Return the server's folder, or None unless `fedsap deploy start` runs this server."""
    return Path(keys).parent if (keys := os.environ.get(KEYS_VARIABLE)) else None


def admitted_names() -> set[str]:
    return _names_in("keys")


def admitted_keys() -> dict[str, bytes]:
    keys = {}
    server = server_folder()
    for path in server.glob(f"keys/{KEY_FILES}") if server else ():
        with suppress(OSError):
            keys[tidy(path.stem)] = path.read_bytes()
    return keys


def removed_names() -> set[str]:
    """Return the sites that were removed.

    `deploy remove-site` moves a key to `removed/`. A new key admits the name again.
    """
    return _names_in(REMOVED_KEYS) - admitted_names()


def _names_in(folder: str) -> set[str]:
    server = server_folder()
    return {tidy(path.stem) for path in server.glob(f"{folder}/{KEY_FILES}")} if server else set()


def check_name(grid: Grid, node: int, name: str) -> str | None:
    """Why the node may not have that name, if so. Flower has checked that it holds its key."""
    if not (folder := os.environ.get(KEYS_VARIABLE)):
        return None
    own = [info.public_key for info in grid.get_nodes() if info.node_id == node]
    names = []
    for path in Path(folder).glob(KEY_FILES):
        with suppress(ValueError, UnsupportedAlgorithm):
            if own and load_ssh_public_key(path.read_bytes()) == load_pem_public_key(own[0]):
                names.append(tidy(path.stem))
    if name in names:
        return None
    whose = f"belongs to {names[0]}" if names else "is not in the server's keys/ folder"
    return (
        f"it claims the name {name}, but its key {whose}. A site's name is that of its .pub file."
    )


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
    if is_masked:
        _check_sum_stays_secure(progress, members, names)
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


def _check_sum_stays_secure(
    progress: Progress, left: Mapping[str, Profile], removed: Collection[str]
) -> None:
    if sum(member.learns for member in left.values()) < 2:
        raise RunError(
            f"Without {listing(removed)}, one site is left, and a secure sum needs two. Start a "
            "new run."
        )
    if progress.round and any(member.reliance.counts_on for member in progress.members.values()):
        raise RunError(
            f"These sites shared their noise, so a second total would give away what "
            f"{listing(removed)} sent. Start a new run, for which the sites need budget."
        )
