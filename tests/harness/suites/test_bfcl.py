import decimal
import random
import sys
from collections import Counter
from dataclasses import replace
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from handoff_gate_graphs import Call
from handoff_gate_harness.suites.bfcl import BfclSuite
from handoff_gate_harness.suites.bfcl.backends import Backends
from handoff_gate_harness.suites.bfcl.data import CATEGORIES, STRATA, entries, tool_docs
from handoff_gate_harness.suites.bfcl.environment import BfclEnvironment
from handoff_gate_harness.suites.bfcl.wheel import bfcl_module
from handoff_gate_harness.suites.reference import replay

pytestmark = pytest.mark.full


def entry_with(backend):
    return next(entry for entry in entries().values() if backend in entry.fields["involved_classes"])


def tools(environment):
    return {tool.name: tool for tool in environment.tools}


async def play(entry, turns):
    environment = BfclEnvironment(entry)
    for turn in turns:
        for call in turn.calls:
            await tools(environment)[call.name].ainvoke(call.args)
        await environment.reply(turn.reply)
    return await environment.judge("")


def stock_verdict(entry, turns):
    """BFCL's whole checker, `eval` and all, on calls that this file wrote."""

    def source(call):
        return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.args.items())})"

    checker = bfcl_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker").multi_turn_checker
    calls = [[[source(call)] for call in turn.calls] for turn in turns]
    # It keeps its backends under the model's name.
    return checker(calls, entry.ground_truth, entry.fields, entry.category, f"m{uuid4().hex}")["valid"]


def mutated(turns, rng):
    index = rng.choice([index for index, turn in enumerate(turns) if turn.calls])
    calls = list(turns[index].calls)
    place = rng.randrange(len(calls))
    call = calls[place]
    altered = Call(
        call.name, {k: v + type(v)(1) if type(v) in (str, int) else v for k, v in call.args.items()}
    )
    calls[place : place + 1] = rng.choice([[], [call, call], [altered], [Call(call.name, {"no": 1}), call]])
    return [*turns[:index], replace(turns[index], calls=calls), *turns[index + 1 :]]


def test_each_category_has_fifty_tasks_in_each_stratum():
    cells = Counter((task.split, task.stratum) for task in BfclSuite().tasks([]))
    assert cells == {(category, stratum): 50 for category in CATEGORIES for stratum in STRATA.values()}


def test_a_scripted_worker_plays_the_turn_that_it_is_handed():
    for entry in entries().values():
        solve = replay(entry.turns).solve
        for turn in entry.turns:
            steps = [*turn.calls, turn.reply]
            assert list(solve(f"Context: {turn.message.strip()}"))[: len(steps)] == steps, entry.task.id


def test_every_tool_has_a_valid_json_schema():
    backends = {name for entry in entries().values() for name in entry.fields["involved_classes"]}
    schemas = [schema for backend in backends for _, schema in tool_docs(backend).values()]
    assert len(schemas) == 128
    for schema in schemas:
        Draft202012Validator.check_schema(schema)


async def test_verdicts_on_altered_calls_equal_those_of_the_stock_checker():
    rng, verdicts = random.Random(0), Counter()
    for entry in entries().values():
        turns = mutated(entry.turns, rng)
        ours = (await play(entry, turns)).success
        assert ours == stock_verdict(entry, turns), entry.task.id
        verdicts[ours] += 1
    assert min(verdicts[True], verdicts[False]) > 200


async def test_a_verdict_names_the_turns_that_failed():
    entry = entries()["multi_turn_base_0"]
    first, second, *_ = entry.turns
    verdict = await play(entry, [first, replace(second, calls=[Call("pwd")])])
    assert verdict.failed_tests == [
        "turn 2: execution_response_mismatch",
        "turn 3: empty_turn_model_response",
        "turn 4: not_reached",
    ]
    assert (verdict.success, verdict.pass_percentage, verdict.num_tests) == (False, 25, 4)


async def test_a_last_turn_without_calls_earns_nothing_but_must_be_reached():
    entry = entries()["multi_turn_base_167"]
    assert not entry.turns[-1].calls
    assert (await play(entry, [replace(turn, calls=[]) for turn in entry.turns])).pass_percentage == 0
    assert (await play(entry, entry.turns[:-2])).failed_tests[-1] == f"turn {len(entry.turns)}: not_reached"


async def test_a_missing_function_arrives_with_its_turn():
    entry = entries()["multi_turn_miss_func_0"]
    [(turn, [name])] = entry.fields["missed_function"].items()
    environment = BfclEnvironment(entry)
    for _ in range(int(turn)):
        assert name not in tools(environment)
        message = await environment.reply("")
    assert name in tools(environment)
    assert "more functions" in message


def test_text_that_looks_like_code_stays_text():
    code, run = "find(x) + len('abc')", tools(BfclEnvironment(entries()["multi_turn_base_0"]))
    run["touch"].invoke({"file_name": "a.txt"})
    run["echo"].invoke({"content": code, "file_name": "a.txt"})
    assert run["cat"].invoke({"file_name": "a.txt"}) == f'{{"file_content": "{code}"}}'


def test_no_argument_of_any_tool_is_compiled():
    marker, compiled = "1+1+ord('m')", []
    sys.addaudithook(lambda event, args: event == "compile" and marker in str(args[0]) and compiled.append(1))
    for backend in {name for entry in entries().values() for name in entry.fields["involved_classes"]}:
        backends = Backends(entry_with(backend))
        for name, (_, schema) in tool_docs(backend).items():
            backends.call(name, dict.fromkeys(schema["properties"], marker))
            backends.call(name, {key: 9 if key == "precision" else marker for key in schema["properties"]})
    assert not compiled
    compile(marker, "", "eval")
    assert compiled, "the hook must be able to see it"


def test_maths_leaves_the_precision_of_the_process_alone_and_refuses_endless_work():
    backends, mpmath = Backends(entry_with("MathAPI")), bfcl_module("mpmath")
    before = decimal.getcontext().prec, mpmath.mp.prec
    assert backends.call("square_root", {"number": 2, "precision": 3}).text == "{'result': Decimal('1.41')}"
    assert not backends.call("logarithm", {"value": 8, "base": 3, "precision": 40}).failed
    assert (decimal.getcontext().prec, mpmath.mp.prec) == before
    assert "exponent must be between" in backends.call("power", {"base": 9, "exponent": 10**12}).text


@settings(max_examples=150)
@given(st.data())
async def test_any_arguments_get_a_result_and_a_verdict(data):
    leaves = (
        st.none() | st.booleans() | st.integers(-9, 10**6) | st.floats() | st.sampled_from(["", "..", "a"])
    )
    values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.just("status"), leaves)
    environment = BfclEnvironment(entries()[data.draw(st.sampled_from(sorted(entries())))])
    for name in data.draw(st.lists(st.sampled_from(sorted(tools(environment))), min_size=4, max_size=8)):
        tool = tools(environment)[name]
        assert isinstance(await tool.ainvoke({key: data.draw(values) for key in tool.args}), str)
    assert (await environment.judge(None)).num_tests >= 1
