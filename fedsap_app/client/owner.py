"""What a real site's owner has decided, and the record that is kept for them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from flwr.app import Message

from fedsap_app.common.code import code_hash
from fedsap_app.config import plugins
from fedsap_app.config.policy import Policy, Refusal
from fedsap_app.config.registry import Traits, load_method
from fedsap_app.protocol.messages import Request, Task, arrays_of, header
from fedsap_app.runs import audit

NodeConfig = Mapping[str, bool | float | int | str]


def policy_of(node: NodeConfig) -> Policy | None:
    return Policy.model_validate_json(str(node["policy"])) if node.get("policy") else None


def path_in(node: NodeConfig, key: str) -> Path | None:
    return Path(str(node[key])).expanduser().resolve() if node.get(key) else None


def records_of(node: NodeConfig) -> Path | None:
    """The folder of the audit log and the ledger."""
    return path_in(node, "records") or path_in(node, "state")


def check_request(policy: Policy, request: Request, model: str) -> None:
    """For every message, since the server may change its settings or misdescribe its method."""
    settings = request.settings
    policy.check_names(settings, model)
    method = load_method(settings.method)
    parts = (plugins.path_of(method.learner), plugins.path_of(method.Options))
    if vars(request.traits) != vars(Traits.of(method)) or (
        isinstance(request, Task) and (request.learner, request.options) != parts
    ):
        raise Refusal("methods", f"the task is not that of {settings.method}.")
    settings.check_fits(request.traits)
    policy.check_run(settings, request.traits)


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
