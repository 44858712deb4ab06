import os
import socket

import pytest
from support import ROOT, FileGate

import dataworkers as dw


@pytest.fixture(scope="session")
def cluster():
    """Two nodes on this machine. The head offers a CPU too, so workers spread over both."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray probes the network: run this through scripts/loopback-only"
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**28}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        nodes.add_node(**node)
        ray.init(address=nodes.address, log_to_driver=False)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture
def gate(tmp_path, no_thread_is_left):
    gate = FileGate(tmp_path)
    yield gate
    gate.open()
    dw.global_coordinator.stop()
    gate.close()
