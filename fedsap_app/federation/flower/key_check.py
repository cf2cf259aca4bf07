"""Learning what a SuperLink makes of a site's key and clock, without joining."""

import ssl
from contextlib import suppress

import httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

KNOWN_KEY, UNKNOWN_KEY, BAD_TIME = 400, 412, 401  # The status of its answer.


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
