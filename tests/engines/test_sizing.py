import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedsap_app.client.sites import node_of
from fedsap_app.common import hardware
from fedsap_app.common.hardware import Workers, choose_threads
from fedsap_app.engines.inline import simulated_nodes
from fedsap_app.engines.server_app import serve
from fedsap_app.engines.stand_ins import StandIns
from fedsap_app.protocol.messages import STAND_IN
from fedsap_app.runs.folder import RunFolder
from tests.support import FaultyGrid, models, same, small_run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A large machine, of which a container gets the cores and gigabytes that the test names."""
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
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


def test_two_nodes_stand_in_for_five_clients_and_the_largest_go_first(tmp_path):
    plain = small_run(tmp_path / "plain", {"clients": 5, "data.partition": "dirichlet"})
    grid = FaultyGrid(simulated_nodes(2))
    with grid.running():
        serve(StandIns(grid, 5), RunFolder(plain.folder).settings(), tmp_path / "few", False)
    assert same(models(tmp_path / "few"), models(plain.folder))
    order = [message.content[STAND_IN]["partition-id"] for _, r, message in grid.log if r == 1]
    sizes = [plain.summary["per_client"][str(number)]["train_images"] for number in order]
    assert sizes == sorted(sizes, reverse=True)
    assert order != sorted(order)


def test_a_real_site_stands_in_for_nobody():
    site = {"site": "a", "data": "images", "state": "state"}
    with FaultyGrid([]).running():
        role = ConfigRecord({"partition-id": 3, "num-partitions": 9})
        message = Message(RecordDict({STAND_IN: role}), 100, "train")
    assert node_of(message, Context(1, 100, site, RecordDict(), {})) == site
