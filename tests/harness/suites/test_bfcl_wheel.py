import pytest

from handoff_gate_harness import InfrastructureError
from handoff_gate_harness.suites.bfcl import wheel


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(tmp_path / "cache"))


def left_behind(tmp_path):
    return [path.name for path in (tmp_path / "cache/bfcl").iterdir() if path.is_dir()]


def test_a_failed_fetch_says_what_to_check_and_leaves_nothing(tmp_path, monkeypatch):
    for name, value in {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "UV_NO_CONFIG": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InfrastructureError, match=r"^uv could not fetch bfcl-eval [^\n]*UV_DEFAULT_INDEX"):
        wheel.install()
    assert left_behind(tmp_path) == []


@pytest.mark.full
def test_first_use_fetches_two_wheels_once_and_clears_an_interrupted_fetch(tmp_path):
    (tmp_path / f"cache/bfcl/{wheel.VERSION}.partial-old/site").mkdir(parents=True)
    steps = []
    folder = wheel.install(steps.append)
    assert wheel.install(steps.append) == folder
    assert len(steps) == 1
    assert sorted(path.name.split("-")[0] for path in folder.glob("*.dist-info")) == ["bfcl_eval", "mpmath"]
    assert left_behind(tmp_path) == [wheel.VERSION]


@pytest.mark.full
def test_a_wheel_with_another_hash_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(wheel.WHEELS, f"bfcl-eval=={wheel.VERSION}", "0" * 64)
    with pytest.raises(InfrastructureError, match=r"(?i)hash mismatch"):
        wheel.install()
    assert left_behind(tmp_path) == []
