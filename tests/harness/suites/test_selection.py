from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals.errors import InputError
from handoff_gate_harness import Task
from handoff_gate_harness.suites.selection import select

TASKS = [
    Task(f"{split}_{stratum}_{n}", split=split, stratum=stratum)
    for split in ("train", "test")
    for stratum, size in (("retail", 15), ("airline", 5))
    for n in range(size)
]


def test_an_empty_list_takes_every_task():
    assert select(TASKS, []) == TASKS


def test_ids_and_groups_add_up_without_repeats():
    chosen = select(TASKS, ["test_airline_3", "test/airline", "mine"], {"mine": ["train_retail_0"]})
    assert [task.id for task in chosen] == [*(f"test_airline_{n}" for n in (3, 0, 1, 2, 4)), "train_retail_0"]


def test_a_sample_keeps_the_proportions():
    cells = Counter((task.split, task.stratum) for task in select(TASKS, ["all:8"]))
    assert cells == {
        ("train", "retail"): 3,
        ("test", "retail"): 3,
        ("train", "airline"): 1,
        ("test", "airline"): 1,
    }


@given(st.integers(1, len(TASKS) - 1), st.permutations(TASKS))
def test_a_sample_grows_by_adding_whatever_the_order_of_the_tasks(size, shuffled):
    smaller, larger = select(shuffled, [f"all:{size}"]), select(TASKS, [f"all:{size + 1}"])
    assert len(smaller) == size
    assert set(smaller) < set(larger)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("arline", "Did you mean 'airline'"),
        ("train/test", "holds no task"),
        ("airline:11", "1 to 10"),
        ("airline:0", "1 to 10"),
        ("airline:few", "1 to 10"),
        ("", "No task or group"),
    ],
)
def test_a_bad_entry_says_what_would_do(entry, message):
    with pytest.raises(InputError, match=message):
        select(TASKS, [entry])
