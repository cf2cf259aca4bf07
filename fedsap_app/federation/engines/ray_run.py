"""The process that runs one simulation under Ray. It reads its job from the file that it is given,
and writes its events to standard output."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ray

from fedsap_app.common.errors import FedSAPError, InputError
from fedsap_app.common.events import Failed, Finished, print_event, sending_events_to
from fedsap_app.common.machine import collect_garbage_rarely
from fedsap_app.federation.engines.ray_job import Job
from fedsap_app.federation.flower.environments import drop_dashboard_and_autoscaler


def main(job: Job) -> None:
    # A private Ray starts a process for each of its CPUs, so there a worker counts as one.
    workers = job.workers if job.settings.ray_address else replace(job.workers, threads=1)
    cores = None if job.settings.ray_address else workers.cores
    drop_dashboard_and_autoscaler()
    with ThreadPoolExecutor() as background:  # Ray's start is mostly waiting for its programs.
        imported = background.submit(__import__, "fedsap_app.federation.engines.serving")
        ray.init(include_dashboard=False, logging_level=logging.ERROR, num_cpus=cores)
        imported.result()
    from fedsap_app.federation.engines.ray_grid import RayGrid
    from fedsap_app.federation.engines.serving import serve
    from fedsap_app.federation.flower.runtime import as_server

    assert job.settings.clients
    try:
        with sending_events_to(print_event), as_server():
            grid = RayGrid(job.settings.clients, workers)
            grid.stacks = job.stacks
            serve(grid, job.settings, job.folder, job.resume)
    except FedSAPError as error:
        print_event(Failed(text=str(error), bad_input=isinstance(error, InputError)))
    else:
        print_event(Finished())


if __name__ == "__main__":
    collect_garbage_rarely()
    main(Job.model_validate_json(Path(sys.argv[1]).read_bytes()))
