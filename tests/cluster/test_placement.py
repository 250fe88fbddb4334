import pytest

from embedgauge.workers.cluster import plan_actors
from embedgauge.workers.protocol import PoolConfig

HEAD, SMALL, LARGE, GPUS = {}, {"CPU": 1.0}, {"CPU": 16.0}, {"CPU": 32.0, "GPU": 4.0}


@pytest.mark.parametrize(
    ("nodes", "on_gpus", "workers", "plan"),
    [
        ([HEAD], False, None, []),
        ([HEAD, SMALL, SMALL], False, None, [("cpu", 1)] * 2),
        ([LARGE, LARGE], False, None, [("cpu", 4)] * 8),
        ([LARGE, LARGE], False, 3, [("cpu", 4)] * 3),
        ([SMALL], False, 3, [("cpu", 1)]),
        ([LARGE, GPUS, GPUS], True, None, [("cuda:0", 8)] * 8),
        ([LARGE], True, None, []),
    ],
)
def test_actors_fill_the_cluster_up_to_the_setting(nodes, on_gpus, workers, plan):
    setups = plan_actors(PoolConfig(workers=workers), nodes, on_gpus=on_gpus)
    assert [(setup.device, setup.threads) for setup in setups] == plan
