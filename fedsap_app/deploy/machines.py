"""Running the server or a site from its folder. Containers and bare machines both start here."""

from pathlib import Path

from filelock import FileLock, Timeout

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.deploy import layout
from fedsap_app.deploy.findings import report
from fedsap_app.deploy.layout import SiteSettings, read_machine
from fedsap_app.deploy.server_checks import check_server
from fedsap_app.deploy.server_machine import run_server
from fedsap_app.deploy.site_checks import check_site
from fedsap_app.deploy.site_machine import run_site
from fedsap_app.deploy.supervisor import stop_signal


def start(folder: Path, changes: dict[str, str]) -> None:
    """`changes` replace settings in the folder's own file, for this start."""
    read_machine(folder, changes)
    (folder / layout.WORK).mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / layout.WORK / ".running").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder} is running already. Stop that first.") from None
    with lock:
        (folder / layout.NODE_ID).unlink(missing_ok=True)
        stopping = stop_signal()
        while not stopping.is_set():
            settings = read_machine(folder, changes)
            if isinstance(settings, SiteSettings):
                run_site(folder, settings, stopping)
            else:
                run_server(folder, settings, stopping)


def check(folder: Path, changes: dict[str, str]) -> None:
    """Raises `InputError` for what a restart cannot cure, and `RunError` if the server is away."""
    settings = read_machine(folder, changes)
    if isinstance(settings, SiteSettings):
        findings = report(check_site(folder, settings, starting=False))
    else:
        findings = report(check_server(folder, settings, starting=False))
    if any(finding.topic == "server" and finding.remedy for finding in findings):
        raise RunError("Without the server, its certificate, the clock and the key are unchecked.")
