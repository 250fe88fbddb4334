import pytest

from tests.support.cluster import why_ray_may_not_start


@pytest.fixture(scope="session", autouse=True)
def _offline():
    if reason := why_ray_may_not_start():
        pytest.skip(reason)
