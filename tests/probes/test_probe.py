import pytest

from embedgauge.probes.probe import pause_after


@pytest.mark.parametrize(
    ("took", "interval", "failures", "pause"),
    [
        (10, 60, 0, 50),
        (130, 60, 0, 50),
        (10, 3600, 1, 30),
        (10, 3600, 3, 120),
        (10, 3600, 5000, 3590),
        (1, 10, 1, 9),
    ],
)
def test_runs_keep_to_the_interval_and_failures_are_tried_sooner(took, interval, failures, pause):
    assert pause_after(took, interval, failures) == pause
