"""What `pip install` gives a user, away from the checkout and without the development tools."""

import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import server as servers
from tests.support.bodies import SMALL, as_json
from tests.support.deploy import ROOT, program, run

PACKAGE = ROOT / "service/embedgauge"


def needed(requirements, seen, extras=()):
    """The installed distributions that `requirements` bring, directly or not."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and requirement not in seen:  # distributions may require each other
            seen.add(requirement)
            found = distribution(requirement.name)
            yield found
            yield from needed(found.requires or [], seen, requirement.extras)


def lend_dependencies(site_packages):
    """Links the declared dependencies and no others, which saves downloading torch again."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for found in needed(project["dependencies"], seen=set()):
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(found.locate_file(name))


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """Of a repository that holds the working tree, so that uncommitted changes are tested too."""
    run(program("git"), "init", "--bare", folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    git = ["git", *author, f"--git-dir={folder}", f"--work-tree={ROOT}"]
    run(*git, "add", "README.md", "pyproject.toml", "service", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Test", cwd=ROOT)
    return f"git+{folder.as_uri()}"


def files_under(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.parametrize("make_source", [wheel, git_url])
def test_an_install_serves_and_reports_outside_the_checkout(make_source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    python, command = home / "bin/python", home / "bin/embedgauge"
    lend_dependencies(site_packages)

    source = make_source(tmp_path / "source")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)

    imported = run(python, "-c", "import embedgauge; print(embedgauge.__file__)").strip()
    assert Path(imported) == site_packages / "embedgauge/__init__.py"
    assert files_under(site_packages / "embedgauge") == files_under(PACKAGE)

    monkeypatch.setattr(servers, "COMMAND", [command])
    (tmp_path / "batch.json").write_bytes(as_json(**SMALL))
    flags = ["--models", ROOT / "models", "--probes", ROOT / "models/probes.toml"]
    with servers.serve(tmp_path, *flags) as server:
        score = [command, "score", "batch.json", "--url", server.url, "--report", "report.html"]
        run(*score, env=servers.clean_environment())
        assert server.metric("embedgauge_precision_at_1", encoder="default") == 1
        assert server.http.get("/docs").is_success
        servers.wait_until(lambda: server.metric("embedgauge_probe_runs_total"), "the probe")
        assert server.metric("embedgauge_probe_success") == 1, server.log
        assert server.stop() == 0
    assert "precision_at_1" in (tmp_path / "report.html").read_text(encoding="utf-8")
