import asyncio

import pytest

from handoff_gate_harness.suites.appworld import AppWorldSuite, install


@pytest.fixture(autouse=True)
def no_real_download(monkeypatch):
    monkeypatch.setattr(install, "DOWNLOAD", ("-c", "raise SystemExit('a test began a download')"))


@pytest.fixture(scope="session")
def python():
    return install.side_python(print)


@pytest.fixture(scope="session")
def starter_root(python):
    return install.starter_root(python, print)


@pytest.fixture(scope="session")
def suite():
    suite = AppWorldSuite()
    suite.prepare([], print)
    yield suite
    asyncio.run(suite.close())


@pytest.fixture
def open_task(suite):
    return lambda id: suite.open(suite.tasks([id])[0])


@pytest.fixture
def cache(python, tmp_path, monkeypatch):
    """A cache that holds the side environment and nothing else. AppWorld mistakes paths like this one."""
    home = tmp_path / "my memory stick" / "appworld"
    home.mkdir(parents=True)
    environment = python.parents[1]
    (home / environment.name).symlink_to(environment)
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(home.parent))
    return home
