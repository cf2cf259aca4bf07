"""Seconds per round on two real SuperNodes, beside an empty Flower app that imports torch.

Both apps run on the same SuperLink, gateway and nodes, and poll for replies equally often.
"""

import re
import tempfile
from pathlib import Path
from statistics import fmean

from common import FEDSAP, record
from testbed import Testbed

from fedsap_app.runs.folder import RunFolder
from fedsap_app.runs.venue import DEPLOYMENT

ROUNDS = 8
PROJECT = """
[project]
name = "empty"
version = "0.1.0"
description = "An empty app"
dependencies = []

[tool.flwr.app]
publisher = "fedsap"
components = { serverapp = "server:app", clientapp = "client:app" }
"""
CLIENT = """
import torch
from flwr.app import Message
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(message, context):
    return Message(message.content, reply_to=message)
"""
SERVER = f"""
import time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    for number in range({ROUNDS} + 1):
        started = time.perf_counter()
        content = RecordDict({{"config": ConfigRecord({{"round": number}})}})
        messages = [Message(content, node, "train") for node in grid.get_node_ids()]
        waiting = set(grid.push_messages(messages))
        assert len(waiting) == 2
        while waiting:
            time.sleep({DEPLOYMENT.poll_seconds})
            for reply in grid.pull_messages(list(waiting)):
                assert reply.has_content()
                waiting.discard(reply.metadata.reply_to_message_id)
        if number:  # The first exchange installs the app, as FedSAP's enrolment does.
            print("seconds:", time.perf_counter() - started)
"""


def main():
    with tempfile.TemporaryDirectory() as scratch, Testbed(scratch, ("a", "b")) as bed:
        for name in bed.sites:
            bed.set_policy(name, None)  # It would refuse the empty app.
        bed.start()
        (app := Path(scratch) / "empty").mkdir()
        for name, text in ("pyproject.toml", PROJECT), ("client.py", CLIENT), ("server.py", SERVER):
            (app / name).write_text(text)
        bed.operate("empty", "flwr", "run", app, "federation", "--stream").wait()
        empty = [float(found) for found in re.findall(r"seconds: (\S+)", bed.log("empty"))]
        command = ["run", "clients=2", f"rounds={ROUNDS}", "--out", "timed"]
        status = bed.operate("fedsap", *FEDSAP, *command, "--superlink", "federation").wait()
        if status or len(empty) != ROUNDS:
            raise SystemExit(bed.log("empty") + bed.log("fedsap"))
        rows = RunFolder(bed.server / "timed").read_metrics()
    ours = [row["seconds"] for row in rows]
    training = fmean(row["train"]["seconds"] for row in rows)
    results = {
        "empty_app_seconds": fmean(empty),
        "fedsap_seconds": fmean(ours),
        "training_seconds": training,
        "fedsap_less_training_over_empty": (fmean(ours) - training) / fmean(empty),
    }
    each = {"empty_rounds": empty, "fedsap_rounds": ours}
    record(
        "round-cost",
        {name: round(value, 2) for name, value in results.items()}
        | {name: [round(value, 1) for value in values] for name, values in each.items()},
    )


if __name__ == "__main__":
    main()
