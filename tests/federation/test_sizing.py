import pytest

from fedsap_app.common.machine import Workers, choose_threads
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.results.folder import RunFolder
from tests.support import FaultyGrid


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A large machine, of which a container gets the cores and gigabytes that the test names."""
    monkeypatch.setattr("fedsap_app.common.machine.CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 256e9}))

    def limit(cores, gigabytes):
        (tmp_path / "cpu.max").write_text(f"{(cores and cores * 100_000) or 'max'} 100000\n")
        (tmp_path / "memory.max").write_text(f"{(gigabytes and gigabytes * 10**9) or 'max'}\n")

    return limit


@pytest.mark.parametrize(
    ("cores", "gigabytes", "clients", "gpus", "workers", "threads"),
    [
        (None, None, 100, 0, 64, 1),
        (16, None, 100, 0, 16, 1),
        (16, None, 4, 0, 4, 4),
        (16, None, 1, 0, 1, 8),
        (16, 6, 100, 0, 4, 4),
        (16, None, 100, 2, 8, 1),
        (2, 1, 20, 0, 1, 2),
    ],
)
def test_workers_and_threads_fit_the_machine(
    machine, cores, gigabytes, clients, gpus, workers, threads
):
    machine(cores, gigabytes)
    plan = Workers.plan(clients, choose_threads(clients), gpus)
    assert (plan.count, plan.threads) == (workers, threads)


def test_the_largest_clients_go_first(tmp_path):
    grid = FaultyGrid(simulated_nodes(5))
    run = RunFolder(grid.serve(tmp_path / "run", {"data.partition": "dirichlet", "rounds": 1}))
    order = [site for site, server_round, _ in grid.log if server_round == 1]
    sizes = [run.read_summary()["per_client"][site]["train_images"] for site in order]
    assert sizes == sorted(sizes, reverse=True)
    assert order != sorted(order)
