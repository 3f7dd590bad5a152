import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import yaml
from conftest import TINY, without_timings

import trojbench

LOOPBACK = "127.0.0.2"
"""Ray would swap 127.0.0.1 for the machine's public address."""
# Read when Ray is imported. The token keeps others out of any port that Ray opens more widely.
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters need Linux")


@pytest.fixture
def two_nodes(monkeypatch):
    """Started as the manual says, with `ray start`."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests starve the workers.
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    address = f"{LOOPBACK}:{port}"
    start = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-ip-address={LOOPBACK}"]
    start += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
    start += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with ExitStack() as nodes:
        folder = nodes.enter_context(tempfile.TemporaryDirectory())  # A short path, for Ray's sockets.
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        for role in (head, [f"--address={address}"]):
            command, unbuffered = [*start, *role], os.environ | {"PYTHONUNBUFFERED": "1"}
            node = nodes.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=unbuffered))
            nodes.callback(node.terminate)  # Not `ray stop`, which would end every cluster on the machine.
            assert any(b"Ray runtime started" in line for line in node.stdout)
        monkeypatch.setenv("RAY_ADDRESS", address)
        yield


def test_a_cluster_survives_a_killed_worker_and_matches_a_local_run(two_nodes, tmp_path):
    (armed := tmp_path / "armed").touch()
    killed = []

    def kill_the_stalled_worker():
        while not (stalled := list(tmp_path.glob("armed-*"))):
            time.sleep(0.05)
        killed.append(int(stalled[0].name.partition("-")[2]))
        os.kill(killed[0], signal.SIGKILL)

    threading.Thread(target=kill_the_stalled_worker, daemon=True).start()
    detector = f"{Path(__file__).parents[1] / 'detectors.py'}:Stall"
    suite = TINY | {"attack": "badnet", "defense": detector, "models": 3, "Stall.armed": str(armed)}
    (file := tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite | {"grid": {"training": ["standard", "pgd"]}}))
    spread = trojbench.sweep(file, executor="ray", store=tmp_path / "shared", progress=False)
    local = trojbench.sweep(file, workers=1, store=tmp_path / "local", progress=False)
    assert killed and set(spread.scores.status) == {"ok"}
    for name in ("models", "attacks", "scores", "detection"):
        pd.testing.assert_frame_equal(without_timings(spread[name]), without_timings(local[name]))
