import pytest

from tests.diagnosis.forked import Forker


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    server = Forker(tmp_path_factory.mktemp("programs"))
    yield server
    server.close()
