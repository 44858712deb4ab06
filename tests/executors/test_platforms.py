"""What macOS and Python 3.14 do differently, against mocks."""

import errno
import pickle
import socket

import numpy as np
import pytest
from support import PATIENCE, in_thread, optional

from dataworkers.executors.channel import Channel


def test_an_array_of_2_gib_is_sent_in_pieces():
    class MacSocket:
        sent = 0

        def send(self, data, flags):
            if len(data) >= 2**31:
                raise OSError(errno.EINVAL, "Invalid argument")
            self.sent += len(data)
            return len(data)

    connection = MacSocket()
    Channel(connection, lambda: None).send("batch", [np.empty(2**31, np.uint8).data])
    assert connection.sent > 2**31


def test_the_pieces_are_joined_again(monkeypatch):
    monkeypatch.setattr("dataworkers.executors.channel._MOST_AT_ONCE", 1000)
    data, (near, far) = np.random.default_rng(0).bytes(100_001), socket.socketpair()
    with near, far:
        received = in_thread(Channel(far, lambda: None).receive)
        Channel(near, lambda: None).send("batch", [data])
        message, (copy,) = received.result(PATIENCE)
    assert (message, bytes(copy)) == ("batch", data)


def test_a_dataset_that_cannot_be_pickled_gets_a_hint_of_the_start_method():
    loader = optional("dataworkers.torch").DataLoader(
        [lambda: 1], num_workers=1, multiprocessing_context="forkserver"
    )
    with (
        pytest.warns(UserWarning, match=r"'forkserver'.*Python 3\.14.*=\"fork\""),
        pytest.raises((AttributeError, pickle.PicklingError), match="lambda"),
    ):
        iter(loader)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_floats_that_numpy_lacks_travel_outside_the_pickle(name):
    torch, wire = optional("torch"), optional("dataworkers.executors.wire")
    tensor = torch.rand(2**17).to(getattr(torch, name))
    pickled, buffers = wire.dumps(tensor)
    assert [len(buffer) for buffer in buffers] == [tensor.nbytes]
    copy = pickle.loads(pickled, buffers=buffers)
    assert copy.dtype == tensor.dtype and torch.equal(copy.float(), tensor.float())


def test_the_drop_in_warns_once_of_a_system_with_no_memfd(monkeypatch, caplog):
    def refuse(label):
        raise OSError("this system has no memfd_create")

    monkeypatch.setattr("dataworkers.environment.memory_file.create", refuse)
    loader = optional("dataworkers.torch").DataLoader(range(4), 4, num_workers=1)
    assert [batch.tolist() for _ in range(3) for batch in loader] == [[0, 1, 2, 3]] * 3
    assert caplog.text.count("go through pipes") == 1
