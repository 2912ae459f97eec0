import json
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from handoff_gate_evals.errors import InputError
from handoff_gate_harness.suites.gaia import GaiaSuite


def tasks(folder, *selection):
    return GaiaSuite(folder).tasks(selection)


def test_the_root_the_split_and_the_file_all_name_the_same_tasks(gaia_folder):
    expected = tasks(gaia_folder)
    assert [(t.id, t.stratum) for t in expected] == [
        ("crates", "level_1"),
        ("gull", "level_2"),
        ("tune", "level_3"),
    ]
    for location in (gaia_folder.parent, gaia_folder.parents[1], gaia_folder / "metadata.jsonl"):
        assert tasks(location) == expected


def test_parquet_reads_like_json_lines(gaia_folder, gaia_rows):
    expected = tasks(gaia_folder)
    (gaia_folder / "metadata.jsonl").unlink()
    rows = [row | {"Level": str(row["Level"]), "file_name": row["file_name"] or None} for row in gaia_rows]
    parquet.write_table(pa.Table.from_pylist(rows), gaia_folder / "metadata.parquet")
    assert tasks(gaia_folder) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(gaia_folder, encoding):
    expected, path = tasks(gaia_folder), gaia_folder / "metadata.jsonl"
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n\r\n").encode(encoding))
    assert tasks(gaia_folder) == expected


def test_a_changed_attachment_changes_only_its_tasks_version(gaia_folder):
    before = tasks(gaia_folder)
    (gaia_folder / "orders.csv").write_text("item,count\ncrates,7\n")
    assert [task.id for task in tasks(gaia_folder) if task not in before] == ["crates"]


def test_readable_leaves_out_what_the_tool_cannot_read(gaia_folder):
    assert [task.id for task in tasks(gaia_folder, "readable")] == ["crates", "gull"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Level": "hard"}, "line 1: 'Level'"),
        ({"Final answer": " "}, "line 1: 'Final answer'"),
        ({"task_id": "same"}, "line 2: task_id 'same' is used twice"),
        ({"file_name": "../orders.csv"}, "without a path"),
        ({"file_name": "lost.csv"}, "Cannot read the attachment"),
        ({"Final answer": "?"}, "test split"),
    ],
)
def test_a_bad_row_is_named(gaia_folder, gaia_rows, change, message):
    (gaia_folder / "metadata.jsonl").write_text("\n".join(json.dumps(row | change) for row in gaia_rows))
    with pytest.raises(InputError, match=message):
        tasks(gaia_folder)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.parquet", "orders.csv"])
def test_a_clone_without_git_lfs_is_recognised(gaia_folder, name):
    (gaia_folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        tasks(gaia_folder)


def test_a_missing_folder_names_the_option(tmp_path):
    for folder in (None, 3, tmp_path / "lost"):
        with pytest.raises(InputError, match="set `folder` under"):
            tasks(folder)


def test_a_missing_extra_stops_the_run_before_it_starts(gaia_folder, gaia_rows, monkeypatch):
    (gaia_folder / "metadata.jsonl").write_text(json.dumps(gaia_rows[0] | {"file_name": "orders.XLSX"}))
    (gaia_folder / "orders.XLSX").touch()
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"handoff-gate\[gaia\]"):
        GaiaSuite(gaia_folder).check([], scripted=False)
