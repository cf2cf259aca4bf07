from flwr.app import ConfigRecord
from flwr.serverapp import ServerApp
from task import DIM, NUM_CLASSES

from fedsap_app import FedSAPStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    # For FedProto, add ramp="constant" and separation=0.
    strategy = FedSAPStrategy(NUM_CLASSES, DIM, fraction_train=config["fraction-train"])
    result = strategy.start(
        grid,
        strategy.initial_arrays(),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"lr": config["lr"]}),
    )
    accuracy = result.evaluate_metrics_clientapp[config["num-server-rounds"]]["accuracy"]
    print(f"Accuracy by the nearest prototype: {accuracy:.3f}")
