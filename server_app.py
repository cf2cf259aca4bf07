"""The server: read the run config, build the strategy, start it.

Under FedSAP every site trains a model of its own, and sends prototypes, not weights: the mean
feature vector of each of its classes. The strategy averages those into a bank, and sends the bank
back with the weights of two losses. Alignment draws features to their class's prototype, and rises
over the rounds, since early prototypes are poor. Separation keeps features away from the other
classes' prototypes.

    flwr run . local-simulation --stream --run-config 'method="fedproto" clients=4'
"""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import fedsap_app

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with fedsap_app.open_run(grid, context) as run:
        # The setting `method` names the class: "fedsap" gives fedsap_app.FedSAP, and "fedproto"
        # gives fedsap_app.FedProto. Each has a file in fedsap_app/methods.
        method = fedsap_app.load_method(run.settings.method)
        strategy = method(run.settings, run.folder, run.resume)
        # Its rounds come from the settings. The loop is in fedsap_app/federation/server/driver.py.
        strategy.start(grid)

        # One of Flower's own strategies can take the place of those three lines. The ClientApp
        # stays as it is, and each client writes its model after the last round.
        #
        # from flwr.serverapp.strategy import FedAvg
        # FedAvg().start(grid, fedsap_app.initial_arrays(context), run.settings.num_rounds)
