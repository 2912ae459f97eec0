import gzip
import json

import pytest

from handoff_gate_evals import InputError
from handoff_gate_evals.routing.loading import load
from tests.support.routing_example import EXAMPLE, FILES, SHIP, tables, write_json_lines, write_parquet

PARQUET = {
    "agents": "data/agent_catalog/train.parquet",
    "workflows": "data/interactive/development.parquet",
    "decisions": "data/decision/development.parquet",
}
FIRST_ID = {"agents": "agent_01", "workflows": "chain-01", "decisions": "chain-01:state-000"}


@pytest.fixture
def data():
    return tables([("chain", "development"), ("failure_recovery", "test")])


@pytest.fixture(params=["json_lines", "parquet"])
def layout(request):
    if request.param == "parquet":
        return write_parquet, PARQUET, "row"
    return write_json_lines, FILES, "line"


def refusal(folder):
    with pytest.raises(InputError) as caught:
        load(folder)
    return str(caught.value)


def test_the_example_on_disk_is_what_its_source_writes(tmp_path):
    write_json_lines(tmp_path, tables())
    for name in FILES.values():
        assert (EXAMPLE / name).read_text() == (tmp_path / name).read_text()


def test_both_layouts_read_alike(tmp_path):
    lines, parquet = load(EXAMPLE), load(write_parquet(tmp_path, tables()))
    assert (lines.decisions, lines.workflows) == (parquet.decisions, parquet.workflows)
    assert lines.digest() == parquet.digest()
    for one, other in zip(lines.decisions, parquet.decisions, strict=True):
        assert one.observe().model_dump_json() == other.observe().model_dump_json()


def test_the_order_of_rows_and_unknown_fields_change_nothing(tmp_path):
    changed = {name: [row | {"note": 1} for row in reversed(rows)] for name, rows in tables().items()}
    assert load(write_json_lines(tmp_path, changed)).digest() == load(EXAMPLE).digest()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    for name in FILES.values():
        (tmp_path / name).write_bytes(saved((EXAMPLE / name).read_text()))
    assert load(tmp_path).digest() == load(EXAMPLE).digest()


@pytest.mark.parametrize("table", ["workflows", "decisions"])
def test_another_schema_version(tmp_path, data, layout, table):
    write, files, unit = layout
    data[table][0]["schema_version"] = "3.0-beta"
    expected = f"{files[table]}, {unit} 1 ({FIRST_ID[table]}) has schema_version '3.0-beta'"
    assert expected in refusal(write(tmp_path, data))


@pytest.mark.parametrize("table", FILES)
def test_a_missing_file(tmp_path, data, layout, table):
    write, files, _ = layout
    (write(tmp_path, data) / files[table]).unlink()
    assert f"{files[table]} is missing" in refusal(tmp_path)


@pytest.mark.parametrize("table", FILES)
def test_a_duplicate_id(tmp_path, data, layout, table):
    write, files, unit = layout
    data[table].insert(0, data[table][0])
    message = refusal(write(tmp_path, data))
    assert f"{files[table]}, {unit} 2 ({FIRST_ID[table]}) has the same" in message
    assert f"{files[table]}, {unit} 1;" in message


@pytest.mark.parametrize("table", ["workflows", "decisions"])
def test_an_agent_outside_the_catalog(tmp_path, data, layout, table):
    write, files, unit = layout
    pool = data[table][0]["agent_pool"]
    pool.append("agent_99" if table == "workflows" else pool[0] | {"agent_id": "agent_99"})
    expected = f"{files[table]}, {unit} 1 ({FIRST_ID[table]}): 'agent_99' is not in the agent catalog"
    assert expected in refusal(write(tmp_path, data))


@pytest.mark.parametrize(
    ("table", "change", "problem"),
    [
        ("agents", {"agent_id": "STOP"}, "cannot be called 'STOP'"),
        ("agents", {"action_cost": 0}, "action_cost"),
        ("workflows", {"max_steps": 1}, "max_steps"),
        ("workflows", {"max_steps": 101}, "max_steps"),
        ("workflows", {"max_cost": 0}, "max_cost"),
        ("workflows", {"max_steps": 4}, "no actions reach the goal"),
        ("workflows", {"split": "train"}, "'train' is not one of"),
        ("workflows", {"initial_facts": ["odd"]}, "'odd' is not in fact_descriptions"),
        ("workflows", {"agent_pool": ["agent_01"]}, "acts but is not in agent_pool"),
        ("workflows", {"distractor_ids": ["agent_99"]}, "'agent_99' is a distractor but"),
        ("workflows", {"initial_facts": ["release_pending"], "transitions": [SHIP, SHIP]}, "match at once"),
        ("decisions", {"admissible_actions": []}, "admissible_actions"),
        ("decisions", {"admissible_actions": ["agent_99"]}, "'agent_99' is in a label"),
        ("decisions", {"distractor_actions": ["agent_99"]}, "'agent_99' is in a label"),
        ("decisions", {"candidate_actions": ["agent_99"]}, "'agent_99' is a candidate"),
        ("decisions", {"agent_pool": [None]}, "agent_pool.0"),
        ("decisions", {"agent_pool": [{"agent_id": []}]}, "agent_pool.0.agent_id"),
        ("decisions", {"decision_id": None}, "decision_id"),
        ("decisions", {"budget": {}}, "budget.steps_remaining"),
    ],
)
def test_a_bad_record_is_named_with_its_fault(tmp_path, data, table, change, problem):
    data[table][0].update(change)
    message = refusal(write_json_lines(tmp_path, data))
    assert f"{FILES[table]}, line 1 (" in message
    assert problem in message


@pytest.mark.parametrize(
    ("text", "problem"),
    [('{"agent_id": ', "is not JSON"), ("[1]", "is not a JSON object"), ("[" * 5000, "is not JSON")],
    ids=["cut short", "a list", "too deep"],
)
def test_a_line_that_is_no_record(tmp_path, data, text, problem):
    (write_json_lines(tmp_path, data) / "agents.jsonl").write_text(f"{json.dumps(data['agents'][0])}\n{text}")
    assert f"agents.jsonl, line 2 {problem}" in refusal(tmp_path)


def test_a_git_lfs_pointer_in_place_of_a_parquet_file(tmp_path, data):
    (write_parquet(tmp_path, data) / PARQUET["decisions"]).write_text("version 1\noid sha256:00\nsize 1\n")
    assert "development.parquet is not a readable Parquet file" in refusal(tmp_path)


def test_a_folder_that_holds_no_dataset(tmp_path):
    assert "has neither agents.jsonl nor" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "absent")


def test_one_track_needs_only_its_own_files(tmp_path, data):
    (write_json_lines(tmp_path, data) / FILES["decisions"]).unlink()
    assert [workflow.id for workflow in load(tmp_path, "b").workflows] == ["failure_recovery-03", "chain-01"]


def test_a_decision_that_cannot_be_won_is_accepted(tmp_path, data):
    data["decisions"][0].update(progress_actions=[], oracle_efficient_actions=[])
    assert (("agent_01",), (), ()) in [row.labels for row in load(write_json_lines(tmp_path, data)).decisions]


def test_a_row_may_word_a_card_in_its_own_way(tmp_path, data):
    data["decisions"][1]["agent_pool"][0]["role_goal"] = "Reworded."
    cards = [card for row in load(write_json_lines(tmp_path, data)).decisions for card in row.agent_pool]
    assert [card.role_goal for card in cards].count("Reworded.") == 1


def test_a_workflow_is_seen_when_development_has_its_logic():
    dataset = load(EXAMPLE)
    assert {case.family: dataset.novelty(case) for case in dataset.workflows if case.split == "test"} == {
        "chain": "seen",
        "join": "seen",
        "failure_recovery": "unseen",
        "release": "unseen",
    }
