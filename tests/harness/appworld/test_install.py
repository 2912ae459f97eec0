"""The first-use set-up, when it is interrupted, started twice or cannot work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from handoff_gate_harness.cache import built_once
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.suites.appworld import install

SET_UP = """
from handoff_gate_harness.suites.appworld import install
say = lambda step: print(step, flush=True)
print(install.starter_root(install.side_python(say), say))
"""
PROOF = Path("proof")


def set_up():
    return subprocess.Popen(
        [sys.executable, "-c", SET_UP], stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def folders(cache):
    return sorted(path.name for path in cache.iterdir() if path.is_dir() and not path.is_symlink())


def build(folder):
    (folder / PROOF).touch()


@pytest.mark.full
def test_after_a_kill_two_set_ups_at_once_build_one_whole_world(cache, starter_root):
    with set_up() as killed:
        assert killed.stdout.readline().startswith("Generating")
        os.killpg(killed.pid, signal.SIGKILL)
    [leftover] = folders(cache)
    assert ".partial-" in leftover

    with set_up() as first:
        assert first.stdout.readline().startswith("Generating")
        with set_up() as second:
            *steps, root = second.stdout.read().splitlines()
        assert first.stdout.read().splitlines() == [root]

    assert steps == ["Waiting for another process that is setting up appworld"]
    assert folders(cache) == [Path(root).name]
    files = [
        {path.relative_to(top) for path in top.glob("data/**/*.*")} for top in (Path(root), starter_root)
    ]
    assert files[0] == files[1]


@pytest.mark.full
def test_ctrl_c_leaves_nothing_half_built(cache):
    def interrupted(folder):
        build(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        built_once(cache / "thing", PROOF, interrupted, print)
    assert folders(cache) == []
    assert (built_once(cache / "thing", PROOF, build, print) / PROOF).exists()


@pytest.mark.full
def test_what_is_built_is_built_again_only_if_it_is_damaged(cache):
    proof = built_once(cache / "thing", PROOF, build, print) / PROOF
    built_once(cache / "thing", PROOF, lambda _: pytest.fail("built twice"), print)
    proof.unlink()
    built_once(cache / "thing", PROOF, build, print)
    assert proof.exists()


def test_a_cache_that_cannot_be_written_names_the_fix(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(tmp_path / "file"))
    with pytest.raises(InfrastructureError, match="Set HANDOFF_GATE_CACHE to a writable folder"):
        install.side_python(print)


def test_a_failed_install_gives_one_line_and_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(InfrastructureError, match=r"^Could not install AppWorld \(.+\)\. Check that uv .*$"):
        install.side_python(print)
    assert folders(tmp_path / "appworld") == []


def test_our_python_settings_and_the_users_root_stay_out_of_appworld(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/ours")
    monkeypatch.setenv("APPWORLD_ROOT", "/theirs")
    assert not {"/ours", "/theirs"} & set(install.side_environ().values())
