"""Flower's own node state and receiving step, with a link that fails part of the way."""

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.start_client_internal import _pull_and_store_message

from fedsap_app.federation.flower.runtime import RUN_ID, as_server, set_id
from fedsap_app.federation.flower.supernode import store_whole_message


def receive(**faults):
    """The node's state after one message, and the message's parts."""
    with as_server():
        message = Message(RecordDict({"config": ConfigRecord({"round": 3})}), 7, "train")
    set_id(message, message.object_id)
    parts = {key: part.deflate() for key, part in get_all_nested_objects(message).items()}
    state = NodeStateFactory(ObjectStoreFactory()).state()
    state.store_run(Run.create_empty(RUN_ID))
    link = {
        "receive": lambda: (remove_content_from_message(message), get_object_tree(message)),
        "pull_object": lambda _, key: parts[key],
        "confirm_message_received": lambda *_: None,
    }
    unused = dict.fromkeys(["node_config", "get_run", "get_fab", "trusted_entities"])
    node = {"state": state, "object_store": state.object_store}
    store_whole_message(_pull_and_store_message, **link | faults, **node, **unused)
    return state, parts


def test_a_whole_message_becomes_a_task():
    state, parts = receive()
    assert len(state.get_tasks()) == 1
    assert {key: state.object_store.get(key) for key in parts} == parts


@pytest.mark.parametrize("error", [RunNotRunningException, ConnectionError])
@pytest.mark.parametrize("step", ["pull_object", "confirm_message_received"])
def test_a_message_that_breaks_off_leaves_the_worker_no_task(step, error):
    def fail(*_):
        raise error

    state, _ = receive(**{step: fail})
    assert not state.get_tasks()
    assert not state.get_messages_legacy()
