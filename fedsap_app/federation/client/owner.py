"""What a real site's owner has decided, and the record that is kept for them."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from flwr.app import Context, Message
from pydantic import BaseModel, ValidationError

from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import PublicError, listing
from fedsap_app.common.files import RESTORE, private_folder, read_stored
from fedsap_app.common.names import folder_name, tidy
from fedsap_app.config import plugins
from fedsap_app.config.keys import DataSettings, Description, OwnData
from fedsap_app.config.registry import Traits, load_method
from fedsap_app.config.schema import Settings
from fedsap_app.config.section import put_nested
from fedsap_app.federation.client.site import pin
from fedsap_app.federation.messages import Problem, Request, Task, arrays_of, header
from fedsap_app.privacy import records
from fedsap_app.privacy.policy import Policy, Refusal
from fedsap_app.results.folder import changed_settings
from fedsap_app.results.migrations.runs import stored_settings

SETTINGS = "settings.json"
SETTLED_LATER = ("alone=", "clients=", "model.tuned-blocks=")  # By the server, after enrolment.
DECIDED_HERE = (*Description.model_fields, "layout")
NODE_KEYS = (
    "data-path",
    "site",
    "state",
    "records",
    "identity",
    "peers",
    "policy",
    "description",
    "device",
    "threads",
    "weights",
    "number",
)
NodeConfig = Mapping[str, bool | float | int | str]
Kind = TypeVar("Kind", bound=BaseModel)


@dataclass(frozen=True)
class Owner:
    """A real site's node config. `fedsap deploy` fills that in from `site.yaml`."""

    node: NodeConfig

    @property
    def has_site_yaml(self) -> bool:
        return "policy" in self.node

    def check_keys(self) -> None:
        """Refuse a key that looks like a misspelling of ours, since it could drop a protection.

        Any other key may be meant for another Flower app.
        """
        known = [*NODE_KEYS, *(f"policy.{field.alias}" for field in Policy.model_fields.values())]
        for key in self.node:
            if key in NODE_KEYS or key.startswith(("policy.", "data.")):
                continue
            meant = [name for name in known if name == f"policy.{key}"]
            if meant := meant or get_close_matches(key, known, n=1, cutoff=0.8):
                raise PublicError(f"its --node-config has the key {key}. Did you mean {meant[0]}?")

    def check_has_ledger(self) -> None:
        if not (self.path("records") or self.path("state")):
            raise PublicError(
                "privacy.epsilon needs a record of its budget that outlasts a move of its images. "
                """Have its owner add state="FOLDER" to its --node-config."""
            )

    def without_paths(self, text: str) -> str:
        """The text without the default state folder, which names the user and the images."""
        if self.path("data-path") and not self.path("state"):
            return text.replace(str(self.state), "STATE")
        return text

    def path(self, key: str) -> Path | None:
        return Path(str(self.node[key])).expanduser().resolve() if self.node.get(key) else None

    @property
    def source(self) -> Path:
        if not (source := self.path("data-path")):
            raise PublicError(
                """it has no images. Start its SuperNode with --node-config 'data-path="FOLDER"'."""
            )
        return source

    @property
    def state(self) -> Path:
        """The site's state folder. By default each folder of images has its own."""
        if given := self.path("state"):
            return given
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        digest = hashlib.sha256(os.fsencode(self.source)).hexdigest()[:8]
        return home / "fedsap" / f"{folder_name(self.source.stem)}-{digest}"

    @property
    def name(self) -> str:
        """The site's name. The default is drawn once, since a path could say too much."""
        if given := tidy(str(self.node.get("site", ""))):
            return given
        private_folder(self.state)
        pin(self.state / "name.txt", lambda: f"site-{secrets.token_hex(3)}")
        return tidy((self.state / "name.txt").read_text("utf-8"))

    @property
    def records(self) -> Path:
        """The folder of the audit log and the ledger."""
        return self.path("records") or self.state

    @property
    def policy(self) -> Policy:
        return self._section(Policy, "policy", "policy")

    @property
    def description(self) -> OwnData:
        return self._section(OwnData, "description", "data")

    def _section(self, kind: type[Kind], whole: str, name: str) -> Kind:
        """Read a section from the JSON under the key `whole`, and from keys like `name.KEY`."""
        values = json.loads(str(self.node.get(whole) or "{}"))
        for key, value in self.node.items():
            if key.startswith(f"{name}."):
                put_nested(values, key.split(".")[1:], value)
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join([name, *map(str, first["loc"])])
            raise PublicError(f"its --node-config has a bad {key}: {first['msg']}.") from None


def checked_settings(
    policy: Policy, request: Request, model: str, has_labels: Callable[[], bool] = lambda: True
) -> Settings:
    """Check a request against the policy, and return its settings.

    This is done for every message, since the server may change its settings or misdescribe its
    method. The rules on what is sent do not bind a site without labels, as long as it is asked for
    nothing.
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
        if is_asked or settings.privacy.is_noisy or request.traits.label_free or has_labels():
            raise
    return settings


def own_data(owner: Owner, settings: Settings) -> DataSettings:
    """A server that chose the label's column or folder could get patients' names as classes."""
    changes = {key: getattr(DataSettings(), key) for key in DECIDED_HERE}
    changes |= {key: value for key, value in owner.description if value is not None}
    return settings.data.model_copy(update=changes)


def ignored_settings(settings: Settings) -> str:
    given = [k for k in DECIDED_HERE if getattr(settings.data, k) != getattr(DataSettings(), k)]
    return listing(f"data.{key.replace('_', '-')}" for key in given)


def check_experiment(state: Path, request: Request, settings: Settings) -> None:
    """Refuse a run whose settings differ from those that it enrolled with."""
    if request.experiment.casefold() in ("latest", "cache", "models"):
        raise PublicError(f"a run cannot be named {request.experiment}.")
    folder = state / request.experiment
    if (folder / SETTINGS).exists():
        stored = read_stored(folder / SETTINGS, dict[str, Any], RESTORE)
        changes = changed_settings(Settings.model_validate(stored_settings(stored)), settings)
        if changes := [change for change in changes if not change.startswith(SETTLED_LATER)]:
            raise PublicError(f"it enrolled in this run with {listing(changes)}. Start a new run.")
    elif request.settings.privacy.is_noisy and (isinstance(request, Task) or folder.exists()):
        raise PublicError("it did not enrol in this run under privacy.epsilon. Start a new run.")


def pin_settings(folder: Path, request: Request, secure_sum: bool) -> None:
    pin(folder / SETTINGS, request.settings.with_secure_sum(secure_sum).model_dump_json)


def stock_experiment(context: Context) -> str:
    """The name of a run whose strategy is one of Flower's own, and gives it none."""
    return f"flower-{context.run_id}"


def log_reply(context: Context, message: Message, reply: Message) -> None:
    folder = Owner(context.node_config).records
    asked: dict[str, object] = {}
    with suppress(ValueError, TypeError):
        asked = dict(json.loads(header(message, "body")))
    settings = asked.get("settings")
    number = asked.get("round")
    if header(message, "server-round").isdecimal():
        number = int(header(message, "server-round"))
    kind, text = _kind_and_text(reply)
    entry = records.AuditEntry(
        experiment=str(asked.get("experiment", stock_experiment(context))),
        round=number if isinstance(number, int) else None,
        code=code_hash(),
        settings=records.keep_settings(folder, settings) if isinstance(settings, dict) else None,
        kind=kind,
        text=text,
        arrays=[
            records.SentArray(
                name=name,
                shape=list(array.shape),
                dtype=array.dtype,
                bytes=len(array.data),
                sha256=hashlib.sha256(array.data).hexdigest(),
            )
            for name, array in arrays_of(reply).items()
        ],
    )
    records.append(folder, entry)


def _kind_and_text(reply: Message) -> tuple[str, str]:
    """Return all of a reply but its arrays, as the audit log holds it."""
    if reply.has_error():
        return Problem.__name__, json.dumps({"text": reply.error.reason})
    if kind := header(reply, "kind"):
        return kind, header(reply, "body")
    metrics = {name: dict(record) for name, record in reply.content.metric_records.items()}
    return "Outcome", json.dumps(metrics)
