"""What a real site's owner has decided, and the record that is kept for them."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedsap_app.client.site import pin
from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import PublicError, listing
from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.config import plugins
from fedsap_app.config.registry import load_method
from fedsap_app.config.schema import DataSettings, Description, OwnData, Settings
from fedsap_app.config.traits import Traits
from fedsap_app.migrations.settings import stored_settings
from fedsap_app.privacy import audit
from fedsap_app.privacy.policy import Policy, Refusal
from fedsap_app.protocol.messages import Request, Task, arrays_of, header
from fedsap_app.runs.folder import changed_settings

SETTINGS = "settings.json"
SETTLED_LATER = ("alone=", "clients=", "model.tuned-blocks=")  # By the server, after enrolment.
DECIDED_HERE = (*Description.model_fields, "layout")
NodeConfig = Mapping[str, bool | float | int | str]


def policy_of(node: NodeConfig) -> Policy:
    return Policy.model_validate_json(str(node.get("policy") or "{}"))


def path_in(node: NodeConfig, key: str) -> Path | None:
    return Path(str(node[key])).expanduser().resolve() if node.get(key) else None


def records_of(node: NodeConfig) -> Path | None:
    """The folder of the audit log and the ledger."""
    return path_in(node, "records") or path_in(node, "state")


def checked_settings(
    policy: Policy, request: Request, model: str, has_labels: Callable[[], bool] = lambda: True
) -> Settings:
    """For every message, since the server may change its settings or misdescribe its method.

    The rules on what is sent do not bind a site without labels, as long as it is asked for nothing.
    """
    settings = request.settings
    policy.check_names(settings, model)
    method = load_method(settings.method)
    parts = (plugins.path_of(method.learner), plugins.path_of(method.Options))
    if vars(request.traits) != vars(Traits.of(method)) or (
        isinstance(request, Task) and (request.learner, request.options) != parts
    ):
        raise Refusal("methods", f"the task is not that of {settings.method}.")
    is_due = settings.can_sum_securely(request.traits) and not request.traits.sends_nothing
    settings = settings.with_secure_sum(is_due)
    settings.check_fits(request.traits)
    is_asked = isinstance(request, Task) and (request.train or request.count_scores)
    if (
        isinstance(request, Task)
        and request.count_scores
        and (request.train or request.evaluate or not settings.pools_score_counts(request.traits))
    ):
        raise PublicError("it was asked for counts of scores, for which this run has no use.")
    try:
        policy.check_run(settings, request.traits)
    except Refusal:
        if is_asked or settings.privacy.epsilon or request.traits.label_free or has_labels():
            raise
    return settings


def own_data(node: NodeConfig, settings: Settings) -> DataSettings:
    """A server that chose the label's column or folder could get patients' names as classes."""
    own = OwnData.model_validate_json(str(node.get("description", "{}")))
    changes = {key: getattr(DataSettings(), key) for key in DECIDED_HERE}
    changes |= {key: value for key, value in own if value is not None}
    if settings.privacy.epsilon:  # A refusal past a limit would tell the number of images.
        changes["resident_gb"] = math.inf
    return settings.data.model_copy(update=changes)


def ignored_settings(settings: Settings) -> str:
    given = [k for k in DECIDED_HERE if getattr(settings.data, k) != getattr(DataSettings(), k)]
    return listing(f"data.{key.replace('_', '-')}" for key in given)


def check_experiment(state: Path, request: Request, settings: Settings) -> None:
    """A run keeps the settings that it enrolled with."""
    if request.experiment.casefold() in ("latest", "cache", "models"):
        raise PublicError(f"a run cannot be named {request.experiment}.")
    folder = state / request.experiment
    if (folder / SETTINGS).exists():
        stored = read_stored(folder / SETTINGS, dict[str, Any], RESTORE)
        changes = changed_settings(Settings.model_validate(stored_settings(stored)), settings)
        if changes := [change for change in changes if not change.startswith(SETTLED_LATER)]:
            raise PublicError(f"it enrolled in this run with {listing(changes)}. Start a new run.")
    elif request.settings.privacy.epsilon and (isinstance(request, Task) or folder.exists()):
        raise PublicError("it did not enrol in this run under privacy.epsilon. Start a new run.")


def pin_settings(folder: Path, request: Request, secure_sum: bool) -> None:
    pin(folder / SETTINGS, request.settings.with_secure_sum(secure_sum).model_dump_json)


def log_reply(folder: Path, message: Message, reply: Message) -> None:
    asked: dict[str, object] = {}
    with suppress(ValueError, TypeError):
        asked = dict(json.loads(header(message, "body")))
    settings, number = asked.get("settings"), asked.get("round")
    entry = audit.Entry(
        experiment=str(asked.get("experiment", "unknown")),
        round=number if isinstance(number, int) else None,
        code=code_hash(),
        settings=audit.keep_settings(folder, settings) if isinstance(settings, dict) else None,
        kind=header(reply, "kind"),
        text=header(reply, "body"),
        arrays=[
            audit.SentArray(
                name=name,
                shape=list(array.shape),
                dtype=array.dtype,
                bytes=len(array.data),
                sha256=hashlib.sha256(array.data).hexdigest(),
            )
            for name, array in arrays_of(reply).items()
        ],
    )
    audit.append(folder, entry)
