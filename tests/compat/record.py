"""Pins a release: `make pin-release COMMIT=v0.2.0` writes releases/VERSION-COMMIT.tar.xz.

Everything in the archive comes from running that commit's own code:

    promises.json   its code's surface, its metrics, and what it answered to program.py
    openapi.json    as committed
    client/         the modules that program.py imported
    models/         its manifests and probe file, and one more probe, `swapped`
    state/          what its server wrote meanwhile
"""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client.parser import text_string_to_metric_families

from tests.compat import surface
from tests.support import server as servers
from tests.support.deploy import ROOT, run
from tests.support.models import toml

HERE = Path(__file__).parent
ENCODER = "recorded"


@contextmanager
def serve(folder, source):
    """The code in `source`, on a release's models and state, once each probe has run."""
    flags = ["--models", folder / "models", "--probes", folder / "models/probes.toml"]
    with servers.serve(
        folder, *flags, "--score-ttl", 1e9, env={"PYTHONPATH": str(source)}
    ) as server:
        servers.wait_until(lambda: all(each["last_run"] for each in probes(server)), "the probes")
        yield server


def probes(server):
    return server.http.get("/probes").raise_for_status().json()["probes"]


def run_program(folder, source, server, encoder, *steps):
    environment = servers.clean_environment(PYTHONPATH=str(source))
    command = [sys.executable, "program.py", server.url, encoder, *steps]
    printed = json.loads(run(*command, cwd=folder, env=environment))
    assert all(Path(file).is_relative_to(source) for file in printed["imported"])
    return printed


def stored(server):
    """What a restart must bring back: the baselines, and the program's series."""
    baselines = server.http.get("/baselines").raise_for_status().json()["baselines"]
    found = {
        f"baseline {info['encoder']}": {"version": info["version"], **info["batch"]}
        | {"created": str(info["created"])}
        for info in baselines
    }
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if labels.get("encoder") == ENCODER and "version" in labels:
                found[f"{name}{dict(sorted(labels.items()))}"] = {"value": f"{value:.13g}"}
    return found


def record(commit, scratch):
    checkout, folder = scratch / "checkout", scratch / "release"
    archived = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archived)) as archive:
        archive.extractall(checkout, filter="data")
    source, models = checkout / "service", folder / "models"
    shutil.copytree(checkout / "models", models, ignore=shutil.ignore_patterns("*.py", "*.md"))
    shutil.copy(checkout / "openapi/openapi.json", folder)
    shutil.copy(HERE / "program.py", folder)

    manifest = tomllib.loads((models / "wine/model.toml").read_text(encoding="utf-8"))
    manifest["weights"] = "../wine/model.onnx"
    (models / "swapped").mkdir()
    (models / "swapped/model.toml").write_text(toml(**manifest))
    with (models / "probes.toml").open("a") as file:
        probe = toml(model="swapped", set="wine/held-out.csv", interval_seconds=3600)
        file.write(f"\n[probes.swapped]\n{probe}")

    with serve(folder, source) as server:
        printed = run_program(folder, source, server, ENCODER)
        promises = {
            "answers": printed["answers"],
            "metrics": surface.of_metrics(server.http.get("/metrics").text),
            "stored": stored(server),
        }
    # From now on this model is broken, which only the stored reference run can show.
    manifest["columns"].reverse()
    (models / "swapped/model.toml").write_text(toml(**manifest))
    del promises["answers"]["model swapped"]["columns"]

    environment = servers.clean_environment(PYTHONPATH=str(source))
    promises["code"] = json.loads(run(sys.executable, HERE / "surface.py", env=environment))
    (folder / "promises.json").write_text(json.dumps(promises, indent=1))
    for file in map(Path, printed["imported"]):
        copy = folder / "client" / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)

    version = run(sys.executable, "-m", "embedgauge", "--version", env=environment).split()[-1]
    short = run("git", "rev-parse", "--short", f"{commit}^{{commit}}", cwd=ROOT).strip()
    path = HERE / "releases" / f"{version}-{short}.tar.xz"
    with tarfile.open(path, "w:xz") as archive:
        for name in ("promises.json", "openapi.json", "program.py", "client", "models", "state"):
            archive.add(folder / name, name)
    return path


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("name the release: make pin-release COMMIT=v0.2.0")
    with TemporaryDirectory() as temporary:
        print(record(sys.argv[1], Path(temporary)).relative_to(ROOT))
