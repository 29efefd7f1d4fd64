"""A Flower app of five nodes. Each moves the model by its own number, but the last one lies."""

import runpy
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from tests.sandbox import leave

EXAMPLE = Path(__file__).parents[2] / "examples/flower_strategy.py"
LIES = [np.full(2, 1e6), np.full(2, np.nan), np.zeros(3)]
client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    node, round = context.node_config["partition-id"], message.content["config"]["server-round"]
    sent = message.content["arrays"]
    weights = sent["weights"].numpy() + node if node < 4 else LIES[round - 1]
    steps = np.asarray(sent["steps"].numpy() + 1)
    metrics = MetricRecord({"num-examples": 10 if node < 4 else 10**9, "loss": float(node**9)})
    arrays = ArrayRecord({"weights": Array(weights), "steps": Array(steps)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    start = ArrayRecord({"weights": Array(np.zeros(2)), "steps": Array(np.array(0))})
    options = {"fraction_evaluate": 0.0, "min_train_nodes": 5, "min_available_nodes": 5}
    strategy = runpy.run_path(str(EXAMPLE))["RobustStrategy"]("median", byzantine=1, **options)
    robust = strategy.start(grid, start, len(LIES))
    plain = FedAvg(**options).start(grid, start, 1)
    found = {name: array.numpy().tolist() for name, array in robust.arrays.items()}
    found["loss"] = robust.train_metrics_clientapp[1]["loss"]
    leave({"robust": found, "plain": plain.arrays["weights"].numpy().tolist()})


if __name__ == "__main__":
    limits = {"num_cpus": 1, "include_dashboard": False}
    config = {"init_args": limits, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, 5, backend_config=config)
