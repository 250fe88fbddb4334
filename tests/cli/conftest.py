import json
import os
from dataclasses import dataclass

import numpy as np
import pytest

from embedgauge.cli.main import main
from tests.support.bodies import clusters


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def replies(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `embedgauge` in this process, in a fresh folder and with a fresh state."""
    for name in [name for name in os.environ if name.startswith("EMBEDGAUGE_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("EMBEDGAUGE_STATE", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def batches(tmp_path):
    """Files of one encoder on three sets of rows, and of a worse one."""
    np.savez(tmp_path / "base.npz", **clusters(0, rows=1024))
    np.savez(tmp_path / "good.npz", **clusters(1, rows=512))
    np.savez(tmp_path / "bad.npz", **clusters(1, rows=512, spread=0.6))
    np.savez(tmp_path / "tiny.npz", **clusters(2, rows=16))
