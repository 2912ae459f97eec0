import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_cohorts.ablation import ablated
from handoff_gate_cohorts.cohort import Cohort, CohortError
from handoff_gate_cohorts.loading import BUILT_IN, MAX_BYTES, builtin_cohorts, load_cohort
from handoff_gate_graphs.fixes import FIXES, completed

CLEAN = 'description = "Café"\ntasks = ["a", "b"]\n\n[arms.one]\ngraph = "single"\n'


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("cohorts") / "mine.toml"

    def load(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_cohort(path)

    return load


def test_every_built_in_is_named_like_its_file_and_says_what_it_is():
    cohorts = builtin_cohorts()
    assert [cohort.name for cohort in cohorts] == sorted(path.stem for path in BUILT_IN.glob("*.toml"))
    assert all(cohort.description for cohort in cohorts)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, line_end):
    assert load(CLEAN.replace("\n", line_end).encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[arms.one]\ngrahp = "single"', "unknown key 'arms.one.grahp'; use 'graph'"),
        ('[arms.one]\ngraph = "planner"\nfixes = ["gait"]', "'gait'; use 'note_tools'"),
        ('[arms.one]\ngraph = "single"\nfixes = ["gate"]', "fixes need"),
        ('[arms.one]\ngraph = "solo"', "unknown graph 'solo'"),
        ('[arms.do_nothing]\ngraph = "single"', "another name"),
        ('[arms."../up"]\ngraph = "single"', "cannot be a name"),
        (f'baseline = "two"\n{CLEAN}', "baseline 'two' is not an arm"),
        ('tasks = ["a", "a"]', "'a' is listed twice"),
        ('[arms.one]\ngraph = "planner"\nfixes = "gate"', "arms.one.fixes is not a list"),
        ('[[arms]]\ngraph = "single"', "arms is not a table"),
        ('model = { name = "openai:x", base_url = "localhost:8000" }', "start it with http"),
        ("schema_version = 2", "upgrade"),
        ("budget.cost = nan", "budget.cost"),
        ('model = { name = "openai:x", base_url = "http://me:sk-1@127.0.0.1" }', "api_key_env"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * (MAX_BYTES + 1), "is over"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_in_one_line(load, text, message):
    with pytest.raises(CohortError, match=message) as error:
        load(text)
    assert "\n" not in str(error.value)
    assert "sk-1" not in str(error.value)


@given(place=st.integers(0, len(CLEAN)), noise=st.binary(max_size=6))
def test_a_damaged_file_loads_or_raises_a_cohort_error(load, place, noise):
    clean = CLEAN.encode()
    try:
        outcome = load(clean[:place] + noise + clean[place + 1 :]).name
    except CohortError as error:
        outcome = str(error)
    assert "mine" in outcome


@given(st.sets(st.sampled_from([fix for fix in FIXES if fix != "follow_ups"]), min_size=2))
def test_an_ablation_has_each_fix_alone_and_left_out_with_no_arm_twice(fixes):
    cohort, source = ablated(Cohort(name="c", arms={"full": {"graph": "planner", "fixes": tuple(fixes)}}))
    variants = [arm.fixes for arm in cohort.arms.values()]
    assert (source, len(set(variants)), () in variants) == ("full", len(variants), True)
    for fix in completed(fixes):
        assert completed([fix]) in variants
        assert fix == "gate" or tuple(other for other in completed(fixes) if other != fix) in variants


@pytest.mark.parametrize("other", ["gate", "finish_after_success"])
def test_follow_ups_is_refused_beside_the_first_success_rule(other):
    with pytest.raises(ValueError, match=f"follow_ups .* {other} does not"):
        Cohort(name="c", arms={"full": {"graph": "planner", "fixes": ("follow_ups", other)}})


def test_an_ablation_of_follow_ups_never_brings_in_the_other_gate():
    fixes = ("follow_ups", "unattended", "require_tool_use")
    cohort, _ = ablated(Cohort(name="c", arms={"full": {"graph": "planner", "fixes": fixes}}))
    assert cohort.arms["only_require_tool_use"].fixes == ("follow_ups", "require_tool_use")
    assert [name for name, arm in cohort.arms.items() if "gate" in arm.fixes] == []


@pytest.mark.parametrize(
    ("keys", "seconds"),
    [
        ("agent_seconds = 60", 60),
        ("agent_seconds = 60\nseconds = 90", 60),
        ("agent_seconds = 60\nseconds = 30", 30),
    ],
)
def test_agent_seconds_is_folded_into_seconds(tmp_path, keys, seconds):
    path = tmp_path / "old.toml"
    path.write_text(f'suite = "appworld"\narms.simple.graph = "single"\n[budget]\n{keys}')
    assert load_cohort(path).budget.model_dump(exclude_unset=True) == {"seconds": seconds}


@pytest.mark.parametrize("value", ["0", "'soon'", "[1]"])
def test_a_wrong_agent_seconds_is_refused(tmp_path, value):
    path = tmp_path / "old.toml"
    path.write_text(f'suite = "appworld"\narms.simple.graph = "single"\n[budget]\nagent_seconds = {value}')
    with pytest.raises(CohortError, match="budget: Input should be"):
        load_cohort(path)
