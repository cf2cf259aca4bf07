"""Downloading all of a message before a node's worker hears of it.

Flower makes the task first. If the run then ends, the rest never comes, and the site's one worker
would wait for it for ever.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.app import Message
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import pull_objects

from fedsap_app.flower.messages import FIRST_BACKOFF_SECONDS

Announcement = tuple[Message, ObjectTree]  # A message without content, and its parts' ids.


def store_whole_message(
    store: Callable[..., int | None],
    receive: Callable[[], Announcement | None],
    pull_object: Callable[[int, str], bytes],
    confirm_message_received: Callable[[int, str], None],
    **rest: Any,
) -> int | None:
    """`store` is Flower's `_pull_and_store_message`, and the others are its arguments."""
    parts: dict[str, bytes] = {}

    def receive_whole() -> Announcement | None:
        if (announced := receive()) is None:
            return None
        about, tree = announced[0].metadata, announced[1]
        ids = list({part.object_id for part in iterate_object_tree(tree)})
        try:
            pull = partial(pull_object, about.run_id)
            parts.update(pull_objects(ids, pull, initial_backoff=FIRST_BACKOFF_SECONDS))
            confirm_message_received(about.run_id, about.message_id)
        except Exception as error:  # The server learns of the loss from its next ping.
            logging.getLogger("flwr").error("Failed to receive a message: %s", error)
            return None
        return announced

    return store(
        receive=receive_whole,
        pull_object=lambda _, part: parts[part],
        confirm_message_received=lambda *_: None,
        **rest,
    )
