import pytest

from support.emulation import Emulation


@pytest.fixture
def emulation(monkeypatch):
    return Emulation(monkeypatch)
