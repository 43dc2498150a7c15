"""Ports for the servers that tests start. A conftest.py imports both names."""

import socket

import pytest

_reservations = []


def free_port():
    """Until the test ends, the kernel gives it to nobody else, but a server that asks for it can listen."""
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


@pytest.fixture(autouse=True)
def release_ports():
    yield
    while _reservations:
        _reservations.pop().close()
