import cProfile

from fedsap_app import FedSAP, load_settings
from fedsap_app import client_app as app
from fedsap_app.federation.engines.grids import InlineGrid, simulated_nodes
from fedsap_app.federation.server.roster import Roster
from fedsap_app.federation.server.strategy import request_of


def test_the_work_of_enrolment_grows_no_faster_than_the_clients(tmp_path):
    def calls(clients):
        settings = load_settings(None, {"clients": clients, "data.ways": 2, "data.shots": 4})
        strategy = FedSAP(settings, tmp_path / str(clients))
        grid = InlineGrid(app, simulated_nodes(clients)[::-1])
        with grid.running(), cProfile.Profile() as profile:
            Roster(grid, request_of(strategy), strategy.progress).assemble()
        assert list(strategy.progress.members) == [str(number) for number in range(clients)]
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # Imports, and the cache.
    assert calls(100) < 5.2 * calls(20)
