"""The files of deploy/, and the outside programs that check them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
NODE_MODULES = ROOT / "tests/deploy/node_modules"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    """The command's output, which a failure shows too."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rules():
    groups = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboards():
    paths = sorted((DEPLOY / "grafana/dashboards").iterdir())
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths]


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def type_errors(folder, imports, values):
    """The names of the `values`, each a TypeScript type and some JSON, that are not of that type.

    Each maps to the compiler's messages.
    """
    if not NODE_MODULES.is_dir():
        pytest.skip("the schemas are not installed: npm ci --prefix tests/deploy")
    (folder / "node_modules").symlink_to(NODE_MODULES)
    for name, (kind, value) in values.items():
        source = f"{imports}\nexport const value: {kind} = {json.dumps(value, indent=1)};\n"
        (folder / f"{name}.ts").write_text(source)
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "es2022"]
    files = [f"{name}.ts" for name in values]
    command = [program("node"), NODE_MODULES / "typescript/bin/tsc", *flags, *files]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not done.stderr
    errors = {}
    for line in done.stdout.splitlines():
        if not line.startswith(" "):
            errors.setdefault(line.partition(".ts(")[0], []).append(line)
    return errors
