"""`deploy check`: whether the server or a site can run, and if not, what to do."""

import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.machine import count_cores, count_gpus, proxy_variables
from fedsap_app.common.names import KEY_FILES, fold, printable
from fedsap_app.config.keys import DataSettings, OwnData
from fedsap_app.config.registry import methods_with
from fedsap_app.config.schema import check_sampler_is_installed
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it, hosts_of
from fedsap_app.deploy.gateway import find_nginx, nginx_command, nginx_config
from fedsap_app.deploy.layout import ServerSettings, SiteSettings
from fedsap_app.federation.flower.control import BAD_TIME, KNOWN_KEY, UNKNOWN_KEY, try_key
from fedsap_app.federation.flower.environments import applied, flower_environment
from fedsap_app.privacy.policy import ANY

LOW_DISK_BYTES = 2 * 10**9
RENEW_WITHIN = timedelta(days=60)
SET_CLOCK = "Have it set by the network: sudo timedatectl set-ntp true"
AHEAD_SECONDS, BEHIND_SECONDS = 5, 305  # What Flower allows a node's clock.
ASK_TO_RENEW = "Have the operator run: fedsap deploy renew SERVER_FOLDER"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    remedy: str = ""  # None is needed if all is well.
    is_fatal: bool = False  # No restart can cure it.

    def __str__(self) -> str:
        mark = "FAILED" if self.is_fatal else "warning" if self.remedy else "ok"
        return printable(f"{mark:8}{self.topic:12}{self.text} {self.remedy}".rstrip())


def report(findings: Iterable[Finding]) -> list[Finding]:
    """Print them, and raise if the machine cannot run."""
    found = []
    for finding in findings:
        print(finding, flush=True)
        found.append(finding)
    if fatal := [f"{each.text} {each.remedy}" for each in found if each.is_fatal]:
        raise InputError("\n".join(fatal))
    return found


def check_files(folder: Path, key: str, *others: str) -> Iterator[Finding]:
    """Yields only faults. Copying a folder between machines often loosens the key's mode."""
    for path in (folder / name for name in (key, *others)):
        if not path.is_file():
            yield Finding(
                "files", f"{path} is missing.", "Copy this machine's folder again, whole.", True
            )
        elif path.suffix == ".crt" and read_certificate(path) is None:
            yield Finding("files", f"{path} is damaged.", "Copy it again.", True)
        elif path.name == key and path.stat().st_mode & 0o077:
            path.chmod(0o600)


def read_certificate(path: Path) -> x509.Certificate | None:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        return None


def check_expiry(certificates: Iterable[x509.Certificate], renew: str) -> Finding:
    chain = list(certificates)
    now = datetime.now(UTC)
    start = max(c.not_valid_before_utc for c in chain)
    end = min(c.not_valid_after_utc for c in chain)
    if now < start:
        text = f"This machine's date, {now:%F}, is before the certificate was made."
        return Finding("clock", text, SET_CLOCK, True)
    if now > end:
        return Finding(
            "certificate", f"It expired on {end:%F}, and today is {now:%F}.", renew, True
        )
    return Finding(
        "certificate", f"Valid until {end:%F}.", renew if end - now < RENEW_WITHIN else ""
    )


def check_disk(path: Path) -> Finding:
    """Check that a folder can be written.

    A full disk is no reason to stop: a run goes on once there is space.
    """
    existing = next(place for place in (path, *path.parents) if place.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("disk", f"Cannot write in {existing}.", "Give this user that folder.", True)
    free = shutil.disk_usage(existing).free
    remedy = "Free some space: old runs and models can go." if free < LOW_DISK_BYTES else ""
    return Finding("disk", f"{free / 1e9:.1f} GB free for {path}.", remedy)


def check_server(folder: Path, server: ServerSettings, starting: bool) -> Iterator[Finding]:
    if faults := list(
        check_files(folder, layout.SERVER_KEY, layout.SERVER_CERTIFICATE, layout.AUTHORITY)
    ):
        yield from faults
        return
    yield _check_certificate(folder, server)
    if not starting and gateway_answers(folder, server):
        yield Finding("server", f"It is running, and answers on port {server.port}.")
    else:
        yield _check_port(folder, "port", server.listen, server.port)
        yield _check_port(folder, "control-port", "127.0.0.1", server.control_port)
        yield _check_nginx(folder, server)
    yield _check_own_clock()
    yield _check_keys(folder)
    yield check_disk(folder)


def gateway_answers(folder: Path, server: ServerSettings) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.listen, server.listen)
    context = ssl.create_default_context(cafile=folder / layout.AUTHORITY)
    try:
        with socket.create_connection((host, server.port), timeout=2) as plain:
            context.wrap_socket(plain, server_hostname="localhost").close()
    except OSError:
        return False
    return True


def _check_certificate(folder: Path, server: ServerSettings) -> Finding:
    own, authority = (
        read_certificate(folder / name) for name in (layout.SERVER_CERTIFICATE, layout.AUTHORITY)
    )
    assert own and authority
    renew = f"Run: fedsap deploy renew {shlex.quote(str(folder))}"
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / layout.SERVER_CERTIFICATE, folder / layout.SERVER_KEY)
        own.verify_directly_issued_by(authority)
    except (ssl.SSLError, ValueError, InvalidSignature):
        text = (
            f"{layout.SERVER_CERTIFICATE} does not fit {layout.SERVER_KEY} or {layout.AUTHORITY}."
        )
        return Finding("certificate", text, renew, True)
    finding = check_expiry([own, authority], renew)
    if not finding.remedy and server.host.lower() not in map(str.lower, hosts_of(own)):
        return Finding("certificate", f"It is not for {server.host}.", renew)
    return finding


def _check_port(folder: Path, setting: str, host: str, port: int) -> Finding:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        remedy = f"Stop what is using it, or change {setting} in {folder / layout.SERVER_SETTINGS}."
        return Finding("port", f"Cannot listen on {host}:{port}: {error.strerror}.", remedy, True)
    return Finding("port", f"{layout.address(host, port)} is free.")


def _check_nginx(folder: Path, server: ServerSettings) -> Finding:
    try:
        program = find_nginx(flower_environment()["PATH"])
    except InputError as error:
        return Finding("gateway", "There is no nginx.", str(error), True)
    (folder / layout.WORK).mkdir(exist_ok=True)
    write_atomically(folder / "nginx.conf", nginx_config(server))
    command = [*nginx_command(program, folder), "-t", "-q"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        text = f"{program} refuses its settings: {' '.join(done.stderr.split())}"
        return Finding("gateway", text, "It needs version 1.15.3 or newer, with SSL.", True)
    return Finding("gateway", f"{program} accepts its settings.")


def _check_own_clock() -> Finding:
    """Check the server's clock, against which the sites' are measured."""
    command = ["timedatectl", "show", "--property=NTPSynchronized", "--value"]
    state = ""
    if shutil.which(command[0]):
        state = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    text = f"It shows {datetime.now(UTC):%F %T} UTC"
    if state == "no":
        return Finding("clock", f"{text}, and nothing keeps it right.", SET_CLOCK)
    return Finding("clock", f"{text}.")


def _check_keys(folder: Path) -> Finding:
    keys = sorted(folder.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}"))
    if bad := [str(key) for key in keys if not as_flower_has_it(key)]:
        return Finding("keys", f"Not a site's public key: {listing(bad)}.", "Copy it again.")
    remedy = "" if keys else f"Copy each site's .pub file into {folder / layout.PUBLIC_KEYS}."
    return Finding(
        "keys", f"Sites that may connect: {listing(key.stem for key in keys) or 'none'}.", remedy
    )


def site_environment(site: SiteSettings) -> dict[str, str]:
    environment = flower_environment()
    if site.proxy:
        environment |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), site.proxy)
    return environment | proxy_variables(environment, site.server)


def check_site(folder: Path, site: SiteSettings, starting: bool) -> Iterator[Finding]:
    """Check all that a site needs.

    When `starting`, the images are not read, which can take minutes.
    """
    data, state = site.paths(folder)
    yield from check_link(folder, site, starting)
    yield check_device(site.device)
    yield check_disk(state)
    if site.policy.epsilon or site.policy.budget:
        try:
            check_sampler_is_installed()
        except InputError as error:
            yield Finding("privacy", "The policy asks for noise.", str(error))
    yield from _check_data(folder, site, data, starting)
    if twin := _writable_twin(folder, data):
        remedy = "Move the images out of this folder, and set FEDSAP_DATA in .env to their place."
        yield Finding("data", f"The read-only {data} can be written as {twin}.", remedy, True)
    if not any(folder.glob(f"{layout.PEERS}/{KEY_FILES}")):
        remedy = f"Get each other site's NAME.pub from it, and put it in {folder / layout.PEERS}."
        yield Finding("peers", "This site knows no other's key, so it joins no secure sum.", remedy)


def _writable_twin(folder: Path, data: Path) -> Path | None:
    """Find a place where a container could write to images that it has mounted read-only."""
    images = data if data.is_dir() else data.parent
    if not images.is_dir() or not os.statvfs(images).f_flag & os.ST_RDONLY:
        return None
    near = (path for depth in ("*/", "*/*/") for path in folder.glob(depth))
    twins = (path for path in (folder, *near) if path.samefile(images))
    return next((path for path in twins if os.access(path, os.W_OK)), None)


def check_link(folder: Path, site: SiteSettings, starting: bool) -> Iterator[Finding]:
    """Check a site's key, its clock and its way to the server.

    When `starting`, a renewed key that the server knows takes the present one's place.
    """
    key = folder / layout.SITE_KEY
    renewed = folder / layout.NEXT_KEY
    here = shlex.quote(str(folder))
    if not key.exists():
        remedy = f"Copy this machine's folder again, whole, or run: fedsap deploy make-key {here}"
        yield Finding("key", f"{key} is missing.", remedy, True)
        return
    if faults := list(check_files(folder, layout.SITE_KEY, layout.AUTHORITY)):
        yield from faults
        return
    try:
        response, certificate = _try_key_file(folder, site, key)
        if (
            renewed.exists()
            and (other := _try_key_file(folder, site, renewed)[0]).status_code == KNOWN_KEY
        ):
            response = other
            if starting:
                renewed.replace(key)
    except InputError as error:
        yield Finding(
            "key",
            str(error),
            f"Copy it again, or run: fedsap deploy make-key --replace {here}",
            True,
        )
        return
    except (httpx.TransportError, httpx.InvalidURL) as error:
        yield _explain(error, folder, site)
        return
    if response.status_code not in (KNOWN_KEY, UNKNOWN_KEY, BAD_TIME):
        text = f"{site.server} answers {response.status_code}, so its SuperLink is not up."
        yield Finding("server", text, "A running site keeps trying.")
        return
    yield Finding("server", f"{site.server} answers.")
    authority = read_certificate(folder / layout.AUTHORITY)
    yield check_expiry(filter(None, (certificate, authority)), ASK_TO_RENEW)
    yield _check_clock(response)
    if response.status_code == UNKNOWN_KEY:
        yield Finding(
            "key",
            "The server does not know this site's key: the site was removed, or not yet added.",
            f"Ask the operator. For a new key to send them, run: fedsap deploy renew {here}",
            True,
        )
    elif response.status_code == KNOWN_KEY:
        yield Finding("key", "The server knows it.")


def _try_key_file(
    folder: Path, site: SiteSettings, key_file: Path
) -> tuple[httpx.Response, x509.Certificate | None]:
    try:
        key = load_ssh_private_key(key_file.read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise TypeError
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{key_file} is not a site's key.") from None
    with applied(site_environment(site)):
        return try_key(
            site.server, key, ssl.create_default_context(cafile=folder / layout.AUTHORITY)
        )


def _explain(error: Exception, folder: Path, site: SiteSettings) -> Finding:
    text = str(error) or type(error).__name__
    settings = folder / layout.SITE_SETTINGS
    today = f"This machine's date is {datetime.now(UTC):%F}."
    if "not yet valid" in text:
        return Finding(
            "clock", f"{today} That is before the certificate was made.", SET_CLOCK, True
        )
    if "has expired" in text:
        remedy = f"If that is wrong, set the clock. Otherwise: {ASK_TO_RENEW}"
        return Finding("certificate", f"The server's has expired. {today}", remedy, True)
    if "mismatch" in text:
        remedy = f"Correct server in {settings}, or: {ASK_TO_RENEW} --host NAME"
        return Finding("certificate", f"The server's is not for {site.server}.", remedy, True)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Finding(
            "certificate",
            f"The server's was not signed by {folder / layout.AUTHORITY}.",
            "Get the present one from the operator. A proxy that opens TLS must exempt the server.",
            True,
        )
    if isinstance(error, httpx.InvalidURL):
        return Finding("server", f"{text}.", f"Correct server or proxy in {settings}.", True)
    return Finding(
        "server",
        f"{'The proxy does not reach' if isinstance(error, httpx.ProxyError) else 'Cannot reach'} "
        f"{site.server}: {text}.",
        f"See that it runs and that its port is open, or set proxy in {settings}. A running site "
        "keeps trying.",
    )


def _check_clock(response: httpx.Response) -> Finding:
    """Compare this clock with the server's, whose time comes in whole seconds."""
    theirs = parsedate_to_datetime(response.headers["date"])
    ahead = (datetime.now(UTC) - theirs).total_seconds() - 0.5
    side = "ahead of" if ahead > 0 else "behind"
    text = f"This machine's clock is {abs(ahead):.0f} s {side} the server's."
    if response.status_code != BAD_TIME and -BEHIND_SECONDS / 2 < ahead < AHEAD_SECONDS / 2:
        return Finding("clock", text)
    text += f" Flower allows {AHEAD_SECONDS} ahead and {BEHIND_SECONDS} behind."
    return Finding(
        "clock", text, f"{SET_CLOCK}, here and on the server.", response.status_code == BAD_TIME
    )


def check_device(wanted: str) -> Finding:
    """Run a kernel, in a process of its own so that this one holds nothing on the GPU."""
    cores = f"The CPU, with {count_cores()} cores."
    if wanted == "cpu" or (wanted == "auto" and not count_gpus()):
        return Finding("device", cores)
    index = int(wanted.partition(":")[2] or 0)
    script = f"from fedsap_app.training.devices import trial; trial({index})"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, check=False
    )
    said = (done.stdout.strip() or done.stderr.strip() or "PyTorch crashed.").splitlines()[-1]
    if not done.returncode:
        return Finding("device", f"CUDA on {said}.")
    if wanted == "auto":
        return Finding("device", f"{cores[:-1]}, because of this:", said)
    return Finding("device", said, "Or set device: auto.", True)


def _check_data(folder: Path, site: SiteSettings, data: Path, starting: bool) -> Iterator[Finding]:
    if not data.exists():
        remedy = (
            f"Put this site's class folders there, set data in {folder / layout.SITE_SETTINGS}, or "
            "start with --data FOLDER."
        )
        yield Finding("data", f"There is no {data}.", remedy, True)
    elif not os.access(data, os.R_OK):
        yield Finding("data", f"Cannot read {data}.", "Give this user access to it.", True)
    elif starting:
        yield Finding("data", f"{data} is there. `fedsap deploy check` also reads it.")
    else:
        yield from _read_data(folder, site, data)


def _read_data(folder: Path, site: SiteSettings, data: Path) -> Iterator[Finding]:
    from fedsap_app.data.sources.classes import SeveralLabels
    from fedsap_app.data.sources.opening import open_source

    own = {key: value for key, value in site if key in OwnData.model_fields and value is not None}
    cache = {"FEDSAP_CACHE": os.environ.get("FEDSAP_CACHE") or str(site.paths(folder)[1] / "cache")}
    try:
        with applied(cache):
            try:
                dataset = open_source(DataSettings(source=str(data), **own), one_site=True)
            except SeveralLabels:
                several = DataSettings(source=str(data), task="multi-label", **own)
                dataset = open_source(several, one_site=True)
    except InputError as error:
        yield Finding("data", "Its images cannot be used.", str(error), True)
        return
    skipped = dataset.skipped
    remedy = (
        f"Replace or remove {len(skipped)} files that cannot be read, such as {skipped[0]}"
        if skipped
        else ""
    )
    held = f"{len(dataset.labels)} images of {len(dataset.classes)} classes."
    if dataset.marks is not None:
        held += " They have several labels, for a run with data.task=multi-label."
    if not dataset.classes:
        held = (
            f"{len(dataset.labels)} images without labels. This site sends nothing, and gets a "
            f"model from {methods_with('serves_unlabelled')}."
        )
    yield Finding("data", held, remedy)
    approved = set(map(fold, site.policy.classes))
    others = [name for name in dataset.classes.values() if not {ANY, fold(name)} & approved]
    text = (
        f"{listing(others, 50)}. Such a name leaves this site only if the operator's run lists it "
        "too, or you add it to policy.classes."
    )
    yield Finding("classes", text if others else "You have approved all of their names.")
