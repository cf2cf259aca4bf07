"""All that the server does differently in a simulation and on real sites.

The clients' side of the same difference is `client/sites.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunMode:
    # The clients are fixed beforehand and nodes never come back. So any failure but divergence
    # stops the run, since it would bias the results. Otherwise sites join late, drop out, are
    # waited for and return.
    fixed_clients: bool
    # Clients keep their state in the run folder, on the server's machine, and the server flushes
    # it to disk. Otherwise they keep it themselves, and a resume has to reach them.
    clients_in_run_folder: bool
    deadline: float | None  # The default, in seconds.
    poll_seconds: float


SIMULATION = RunMode(
    fixed_clients=True, clients_in_run_folder=True, deadline=None, poll_seconds=0.02
)
DEPLOYMENT = RunMode(
    fixed_clients=False, clients_in_run_folder=False, deadline=3600.0, poll_seconds=0.25
)
