import json

import pytest


@pytest.fixture
def gaia_rows():
    """Invented questions in GAIA's layout."""
    columns = ("task_id", "Question", "Level", "Final answer", "file_name")
    rows = [
        ("crates", "How many crates did the café order?", 1, "1200", "orders.csv"),
        ("gull", "Which bird is on the flag of Port Ellery?", "2", "sea gull", ""),
        ("tune", "Which notes are played?", 3, "c, e, g", "tune.mp3"),
    ]
    return [
        dict(zip(columns, row, strict=True)) | {"Annotator Metadata": {"Steps": "SPOILER"}} for row in rows
    ]


@pytest.fixture
def gaia_folder(tmp_path, gaia_rows):
    folder = tmp_path / "GAIA/2023/validation"
    folder.mkdir(parents=True)
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in gaia_rows)
    (folder / "metadata.jsonl").write_text("".join(lines), encoding="utf-8")
    (folder / "orders.csv").write_text("item,count\ncrates,1200\n")
    (folder / "tune.mp3").write_bytes(b"ID3\0")
    return folder
