"""A net that has been run is pickled with what it cached, which names further classes."""

import pickle

import numpy as np
import pytest
from support import ROOT

import dataworkers as dw


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 wrote its arrays")
def test_a_net_that_the_first_release_ran_and_then_pickled_still_runs():
    net, memory = pickle.loads((ROOT / "tests" / "fixtures" / "called-net-1.pickle").read_bytes())
    workspace = dw.Workspace()
    workspace["x"] = x = np.ones((1, 2))
    workspace.run(net)
    assert net(x).tolist() == workspace["output"].tolist() == [[3, 3]]
    assert net.memory(x) == memory
