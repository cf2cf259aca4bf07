"""Asking a SuperLink about its runs and nodes, and what it makes of a site's key and clock."""

import io
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.serde import user_config_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import Run
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsap_app.common.errors import RunError
from fedsap_app.federation.flower.environments import applied, flower_environment

APP = "fedsap/fedsap"
CONTINUES = "continues"  # In a run config: the id of the first Flower run, which was interrupted.
KNOWN_KEY, UNKNOWN_KEY, BAD_TIME = 400, 412, 401  # The status of its answer.


class Unanswered(RunError):
    """The SuperLink cannot be reached."""


class Declined(RunError):
    """The SuperLink answered, and said no."""


@dataclass(frozen=True)
class Attempt:
    """One of Flower's runs. A run of ours takes another after each interruption."""

    run: Run

    @property
    def id(self) -> int:
        return self.run.run_id

    @property
    def config(self) -> dict[str, bool | float | int | str]:
        return dict(user_config_from_proto(self.run.override_config))

    @property
    def first(self) -> int:
        return int(self.config.get(CONTINUES) or self.id)

    @property
    def status(self) -> str:
        """pending, starting, running, completed, stopped, failed or interrupted."""
        status = self.run.status
        if status.sub_status == "failed" and "failed with exception" not in status.details:
            return "interrupted"
        return status.sub_status or status.status

    @property
    def is_over(self) -> bool:
        return self.run.status.status == "finished"


class Control:
    def __init__(self, client: ControlHttpClient) -> None:
        self.client = client

    @classmethod
    def named(cls, connection: str) -> "Control":
        """A connection in the user's Flower config, which `flwr` has already accepted."""
        from flwr.cli.flower_config import read_superlink_connection
        from flwr.cli.utils import init_http_client_from_connection

        with applied(flower_environment()), redirect_stdout(io.StringIO()):
            return cls(init_http_client_from_connection(read_superlink_connection(connection)))

    @classmethod
    def on_loopback(cls, port: int, authority: Path) -> "Control":
        with applied(flower_environment()):
            address = f"127.0.0.1:{port}"
            trusted = authority.read_bytes()
            return cls(ControlHttpClient.from_server_address(address, False, trusted, []))

    def attempt(self, run_id: int) -> Attempt:
        with asking():
            return Attempt(
                self.client.ListRuns(api.ListRunsRequest(run_id=run_id)).run_dict[run_id]
            )

    def attempts(self, most: int = 20) -> list[Attempt]:
        """The newest first."""
        with asking():
            runs = self.client.ListRuns(api.ListRunsRequest(limit=most)).run_dict.values()
        return [Attempt(run) for run in sorted(runs, key=lambda r: r.pending_at, reverse=True)]

    def successor(self, attempt: Attempt) -> Attempt | None:
        later = [a for a in self.attempts(100) if a.run.pending_at > attempt.run.pending_at]
        return next((a for a in reversed(later) if a.first == attempt.first), None)

    def carry_on(self, attempt: Attempt) -> int:
        """Start the same bundle again."""
        request = api.StartRunRequest(
            fab=Fab(hash_str=attempt.run.fab_hash),
            app_spec=f"@{attempt.run.fab_id}",
            override_config=user_config_to_proto(attempt.config | {CONTINUES: str(attempt.first)}),
        )
        with asking():
            return self.client.StartRun(request).run_id

    def stop(self, run_id: int) -> None:
        with asking():
            self.client.StopRun(api.StopRunRequest(run_id=run_id))

    def log(self, run_id: int, after: float) -> Iterator[tuple[str, float]]:
        """Yield pieces of the log until the run is over, each with the `after` that follows it."""
        request = api.StreamLogsRequest(run_id=run_id, after_timestamp=after)
        with asking():
            for piece in self.client.StreamLogs(request):
                yield piece.log_output, piece.latest_timestamp

    def nodes(self) -> list[NodeInfo]:
        """Return the nodes whose keys are or were registered."""
        with asking():
            return list(self.client.ListNodes(api.ListNodesRequest()).nodes_info)

    def register(self, public_key: bytes) -> None:
        with asking():
            self.client.RegisterNode(api.RegisterNodeRequest(public_key=public_key))

    def unregister(self, node: int) -> None:
        with asking():
            self.client.UnregisterNode(api.UnregisterNodeRequest(node_id=node))


class ServerTasks:
    """Takes the runs that wait for a ServerApp, as Flower's SuperExec would."""

    def __init__(self, port: int, authority: Path) -> None:
        self.address = f"127.0.0.1:{port}"
        self.authority = authority
        with applied(flower_environment()):
            trusted = authority.read_bytes()
            self.client = RuntimeHttpClient.from_server_address(self.address, False, trusted, [])

    def next(self) -> tuple[int, list[str]] | None:
        """A run's id, and the command that serves it."""
        with asking():
            request = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            taken = self.client.AcquireTask(request)
        command = ["flwr-serverapp", "--runtime-api-address", self.address, "--token", taken.token]
        command += ["--root-certificates", str(self.authority)]
        return (taken.task.run_id, command) if taken.token else None


@contextmanager
def asking() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        kind = Unanswered if error.response.is_server_error else Declined
        raise kind(f"The SuperLink said: {error.response.text[:300]}") from None
    except httpx.HTTPError as error:
        raise Unanswered(f"The SuperLink does not answer ({error}).") from None


def try_key(
    server: str, key: ec.EllipticCurvePrivateKey, trusted: ssl.SSLContext
) -> tuple[httpx.Response, x509.Certificate | None]:
    """Ask to connect with an impossible heartbeat, which Flower refuses after all else."""
    seen = []

    def note_certificate(response: httpx.Response) -> None:
        connection = response.extensions["network_stream"].get_extra_info("ssl_object")
        with suppress(AttributeError, TypeError):  # Inside a proxy's own TLS there is none.
            seen.append(x509.load_der_x509_certificate(connection.getpeercert(True)))

    signing = [NodeAuthHttpInterceptor(key, key.public_key())]
    client = FleetHttpClient(f"https://{server}", interceptors=signing, verify=trusted, timeout=10)
    client._client.event_hooks = {"response": [note_certificate]}
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    try:
        with client:
            client.ActivateNode(request)
    except httpx.HTTPStatusError as error:
        return error.response, next(iter(seen), None)
    raise httpx.ProtocolError("it is not a FedSAP server")
