import subprocess
from zipfile import ZipFile

import pytest
from uv import find_uv_bin

from tests.support.toy import ROOT


@pytest.mark.full
def test_the_wheel_holds_every_file_of_the_five_packages(tmp_path):
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    packages = [marker.parent for marker in ROOT.glob("*/handoff_gate*/py.typed")]
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert len(packages) == 5
    assert {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources
