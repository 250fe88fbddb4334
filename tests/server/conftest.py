import pytest

from tests.support.server import serve


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    """One service with the default settings. Tests keep apart by using their own encoder names."""
    models = pytestconfig.rootpath / "models"
    offline = {"HF_HUB_OFFLINE": "1"}
    with serve(tmp_path_factory.mktemp("server"), "--models", models, env=offline) as running:
        yield running
