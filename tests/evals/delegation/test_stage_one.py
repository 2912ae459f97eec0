from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals.delegation.cards import statistics
from handoff_gate_evals.delegation.split import split_tasks
from handoff_gate_evals.delegation.study import STUDY_FILE, read_study
from handoff_gate_evals.errors import InputError
from tests.support.delegation import episode, study_of


@pytest.mark.parametrize(
    ("sizes", "stages"), [((53, 86, 26), (32, 133)), ((115, 50), (33, 132)), ((50,) * 4, (40, 160))]
)
def test_the_split_has_the_sizes_of_the_three_suites(sizes, stages):
    split = split_tasks({f"{s}-{n}": str(s) for s, size in enumerate(sizes) for n in range(size)}, suite="x")
    assert (len(split.stage_1), len(split.stage_2)) == stages


def test_stage_one_is_first_by_the_documented_hash():
    tasks = dict.fromkeys("abcde")
    for seed in range(4):
        first = min(tasks, key=lambda task: sha256(f"{seed}|tau|{task}".encode()).hexdigest())
        assert split_tasks(tasks, suite="tau", seed=seed).stage_1 == [first]


@given(st.dictionaries(st.integers(0, 999).map(str), st.sampled_from(["x", "y", None]), max_size=40))
def test_the_split_is_a_partition_that_ignores_order(strata):
    split = split_tasks(strata, suite="s")
    assert sorted(split.stage_1 + split.stage_2) == sorted(strata)
    assert set(split_tasks(dict(reversed(strata.items())), suite="s").stage_1) == set(split.stage_1)
    assert set(split.unprofiled) == set(strata.values()) - {strata[task] for task in split.stage_1}


def profiled(*extra):
    alone = {"condition": None, "stage": 1, "cost": 0.01}
    records = [episode(task, "A", "S", task < 2, **alone) for task in range(3)]
    records += [episode(task, "B", "S" if task else "T", True, **alone) for task in range(3)]
    study = study_of({"A": "a", "B": "b"}, {"S": {}, "T": {}}, stage_1=["0", "1", "2"])
    return study.with_profiles([*records, *extra])


def test_a_card_shows_rates_and_ranks_only_what_has_three_tasks():
    study = profiled()
    first, second = (statistics(study, peer) for peer in study.pool)
    assert "| S | 2/3 | 67% | 1 of 1 | $0.0100 | 1.0 |" in first
    assert "| T | no data |" in first
    assert "| S | 2/2 | 100% | unranked" in second


def test_nothing_from_stage_two_reaches_a_profile():
    later = [episode(2, "A", "S", True), episode(2, "A", "S", True, condition=None)]
    assert profiled(*later, episode(9, "A", "S", True, condition=None, stage=1)) == profiled()


@pytest.mark.parametrize(
    ("text", "advice"), [('{"schema_version": 2, "new": 1}', "upgrade"), ("[", "damaged"), ("[]", "damaged")]
)
def test_a_study_file_that_cannot_be_read_says_what_to_do(tmp_path, text, advice):
    (tmp_path / STUDY_FILE).write_text(text)
    with pytest.raises(InputError, match=advice):
        read_study(tmp_path)
