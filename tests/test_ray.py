import os
import signal
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from conftest import Bench, without_timings

# Read when Ray is imported, and despite its name on Linux too: keeps every address on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray")


@pytest.fixture
def two_nodes(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests starve the workers.
    node = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 80_000_000}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield
    cluster.shutdown()


def test_a_cluster_survives_a_killed_worker_and_matches_a_local_run(two_nodes, bench, tmp_path):
    (armed := tmp_path / "armed").touch()
    killed = []

    def kill_the_stalled_worker():
        while not (stalled := list(tmp_path.glob("armed-*"))):
            time.sleep(0.05)
        killed.append(int(stalled[0].name.partition("-")[2]))
        os.kill(killed[0], signal.SIGKILL)

    threading.Thread(target=kill_the_stalled_worker, daemon=True).start()
    settings = {"defense": f"{Path(__file__).with_name('detectors.py')}:Stall", "models": 3, "Stall.armed": str(armed)}
    spread = bench.run(executor="ray", workers=None, **settings)
    local = Bench(tmp_path / "local").run(**settings)
    assert killed and set(spread.scores.status) == {"ok"}
    for name in ("models", "scores", "detection"):
        pd.testing.assert_frame_equal(without_timings(spread[name]), without_timings(local[name]))
