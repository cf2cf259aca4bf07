"""A site's two programs: Flower's SuperNode, and the worker that answers its messages."""

import json
import os
import secrets
import sys
import threading
from dataclasses import replace
from pathlib import Path

from fedsap_app.common.files import private_folder, write_secret
from fedsap_app.common.network import free_port
from fedsap_app.config.keys import OwnData
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import Watchdog
from fedsap_app.deploy.findings import report
from fedsap_app.deploy.layout import SiteSettings
from fedsap_app.deploy.site_checks import check_link, check_site, site_environment
from fedsap_app.deploy.supervisor import Program, supervise, tell_of_end


def run_site(folder: Path, site: SiteSettings, stopping: threading.Event) -> None:
    """Returns when it is stopped, or should start anew."""
    findings = report(check_site(folder, site, starting=True))
    device = "cuda" if any(each.text.startswith("CUDA") for each in findings) else "cpu"
    data, state = site.paths(folder)
    os.umask(0o077)
    for private in state, folder / layout.RECORDS, folder / layout.WORK:
        private_folder(private)
    write_secret(folder / layout.WORKER_SECRET, secrets.token_hex(32).encode())
    write_secret(folder / layout.PLACES, json.dumps({"state": str(state)}).encode())
    watch = Watchdog(folder / layout.HEARTBEAT)
    print(f"Site {site.site} serves {data}. Its model will be in {state / 'latest'}", flush=True)
    node, worker = site_programs(folder, site, device)

    def tend() -> None:
        if worker.process and watch.is_stuck(worker.process.pid):
            print("The worker is frozen, or far past the server's deadline.", flush=True)
            worker.process.kill()
        # A worker ends with status 0 to give its memory back, and then owes no reply.
        node_status = node.reap()
        worker_status = worker.reap()
        if node_status is not None:
            tell_of_end(node, node_status)
        elif worker_status:
            tell_of_end(worker, worker_status)
        if node_status is not None or worker_status:
            node.stop(0)
            worker.stop(0)
            # The server's clock or certificate may be mended, and then no site should need a start.
            faults = [finding for finding in check_link(folder, site, True) if finding.remedy]
            report(f if f.topic == "key" else replace(f, is_fatal=False) for f in faults)
            if not stopping.wait(max(node.pause, worker.pause)):
                fresh = site_programs(folder, site, device)  # Its port may have been taken.
                node.command, worker.command = fresh[0].command, fresh[1].command
        node.start()
        worker.start()

    try:
        supervise(tend, [folder / layout.SITE_SETTINGS, folder / layout.AUTHORITY], stopping)
    finally:
        worker.stop(1)
        node.stop()
        (folder / layout.HEARTBEAT).unlink(missing_ok=True)


def site_programs(folder: Path, site: SiteSettings, device: str) -> tuple[Program, Program]:
    environment = site_environment(site) | {"FLWR_HOME": str(folder / layout.WORK / "flwr")}
    environment.setdefault("FLWR_LOG_LEVEL", "WARNING")
    environment.setdefault("FEDSAP_CACHE", str(site.paths(folder)[1] / "cache"))
    python, port = [sys.executable, "-P", "-m"], str(free_port())
    node = [
        *(*python, "fedsap_app.deploy.node", str(folder), device),
        *("--superlink", site.server, "--root-certificates", str(folder / layout.AUTHORITY)),
        *("--auth-supernode-private-key", str(folder / layout.SITE_KEY)),
        *("--host", "127.0.0.1", "--port", port, "--isolation", "process"),
        *("--superexec-auth-secret-file", str(folder / layout.WORKER_SECRET)),
        *("--node-config", _node_config(folder, site)),
    ]
    approved = ",".join(site.policy.bundles)
    worker = [*python, "fedsap_app.deploy.worker", port, site.site, str(folder), approved]
    return (
        Program("flower-supernode", node, environment, folder),
        Program("The worker", worker, environment, folder),
    )


def _node_config(folder: Path, site: SiteSettings) -> str:
    data, state = site.paths(folder)
    config: dict[str, str | int] = {
        "site": site.site,
        "data-path": str(data),
        "state": str(state),
        "device": site.device,
        "weights": str(folder / layout.WEIGHTS),
        "number": site.number,
        "threads": site.threads or 0,
        "description": site.model_dump_json(include=set(OwnData.model_fields)),
        "records": str(folder / layout.RECORDS),
        "identity": str(folder / layout.SITE_KEY),
        "policy": site.policy.model_dump_json(),
        "peers": str(folder / layout.PEERS),
    }
    # Flower splits this at quotes before it reads TOML, so a quote inside a value is escaped.
    return " ".join(
        f"{key}="
        + json.dumps(value, ensure_ascii=False).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        for key, value in config.items()
    )
