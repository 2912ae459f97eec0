"""A suite of cases that need no code: the rows of a file or of a Langfuse dataset, and their judge."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages import convert_to_messages

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.display.formats import listed
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.recording import COLUMN
from handoff_gate_harness.suites.case_judges import asks_when_unsure, holds_expected, meets_rubric
from handoff_gate_harness.suites.case_rows import CaseRow, file_rows, read_row, require_no_lost_check
from handoff_gate_harness.suites.cases import Case, CaseSuite
from handoff_gate_harness.suites.datasets import dataset_rows
from handoff_gate_harness.suites.playback.suite import RecordedSuite
from handoff_gate_harness.suites.protocol import Suite, Task, asked_for
from handoff_gate_harness.user_code.fingerprints import digest, fingerprint, stable_json
from handoff_gate_harness.user_code.loading import load_object

DATASET = "langfuse:"
_FROM_THE_EPISODE = ("tool_calls", "state", "model")
_DEFAULT_JUDGE = "default, second edition"
"""Its fingerprint. A resume must not set its verdicts beside those of a default judge with other rules."""


def names_cases(suite: str) -> bool:
    """Whether `suite` is a file or a dataset, and not a built-in name or `module:name`."""
    return suite.startswith(DATASET) or ("." in suite and not re.search(r":[\w.]+$", suite))


def cases_suite(cohort: Cohort, given: Sequence[Mapping[str, Any]] | None = None) -> Suite:
    """The cases that `cohort.suite` names, or else the rows that Python has `given`."""
    if given is not None:
        rows = [read_row(f"Case {number}", row) for number, row in enumerate(given, 1)]
    elif cohort.suite.startswith(DATASET):
        rows = list(dataset_rows(cohort.suite.removeprefix(DATASET)))
    else:
        rows = list(file_rows(Path(cohort.folder or "", Path(cohort.suite).expanduser())))
    if not rows:
        raise InputError(f"{cohort.suite} has no cases; add one with an input.")
    if any(isinstance(row.cells.get(COLUMN), dict) for row in rows):
        return RecordedSuite([(row, *_instruction_and_fields(row)) for row in _with_ids(rows)], cohort)
    if cohort.suite_options:
        raise InputError(f"{cohort.suite} takes no options; remove [suite_options], or --live.")
    return _RowSuite(_with_ids(rows), cohort)


class _RowSuite(CaseSuite):
    def __init__(self, rows: Sequence[CaseRow], cohort: Cohort) -> None:
        self._judge, name, self._judge_code = _judge_of(cohort, rows)
        self._rows = {row.id: row for row in rows}
        self._from_row = asked_for(self._judge, ("input", "expected", "case"))
        names = [name] if any(map(self._judges_answer, rows)) else []
        names += ["the calls that each case lists"] * any(r.expected_calls or r.forbidden_calls for r in rows)
        self.judge_name = ", and by ".join(names)
        self.notes = [f"Judged by {self.judge_name}."]
        self.settles_doubts = self._judge is asks_when_unsure
        if "case" not in self._from_row:
            for row in rows:
                require_no_lost_check(row)
        unread = dict.fromkeys(heading for row in rows for heading in row.unread)
        if unread and "case" not in self._from_row and not _a_hook_takes_the_case(cohort):
            first = next(iter(unread))
            self.warnings = [
                f"Nothing reads {listed(list(unread), 10)} in {cohort.suite}. To give the graph a column, "
                f"call it config.{first} for its config, or input.{first} for its state."
            ]
        super().__init__([self._case(row) for row in rows])

    def case_of(self, task: Task) -> object:
        """A copy, like all that the user's code is given: it may change it, and other arms are to follow."""
        row = self._rows[task.id]
        return deepcopy({"id": row.id, "input": row.input} | row.cells)

    def _case_to_play(self, task: Task) -> Case:
        return self._case(self._rows[task.id])

    def _judges_answer(self, row: CaseRow) -> bool:
        return self._judge_code != _DEFAULT_JUDGE or row.expected is not None

    def _given(self, row: CaseRow) -> dict[str, Any]:
        offered = {"input": row.input, "expected": row.expected, "case": row.cells}
        return {name: deepcopy(offered[name]) for name in self._from_row}

    def _case(self, row: CaseRow) -> Case:
        instruction, fields = _instruction_and_fields(row)
        return Case(
            row.id,
            instruction,
            partial(self._judge, **self._given(row)) if self._judges_answer(row) else None,
            input=fields,
            config=row.config,
            expected_calls=row.expected_calls,
            forbidden_calls=row.forbidden_calls,
        )

    def _fingerprint_of_judge(self, case: Case) -> dict[str, str]:
        given = stable_json(self._given(self._rows[case.id]))
        return {"the judge": self._judge_code, "the expected answer": digest([given])}


def _instruction_and_fields(row: CaseRow) -> tuple[str | list[str], dict[str, Any]]:
    """The user's turn or turns, and the rest of the graph's input."""
    if isinstance(row.input, str):
        return row.input, {**row.fields, "messages": []} if row.fields else {}
    fields = dict(row.input) if isinstance(row.input, dict) else {"messages": row.input}
    if "messages" not in fields:
        text = next(iter(fields.values())) if len(fields) == 1 else json.dumps(fields, ensure_ascii=False)
        return str(text), fields | row.fields
    messages = [fields["messages"]] if isinstance(fields["messages"], str) else fields["messages"]
    if isinstance(messages, list) and messages and all(isinstance(turn, str) for turn in messages):
        if not all(turn.strip() for turn in messages):
            raise InputError(f"{row.where}: one of the user's turns is empty; fill it in, or remove it.")
        return messages if messages[1:] else messages[0], fields | row.fields | {"messages": []}
    try:
        *earlier, last = convert_to_messages(messages)
    except (ValueError, TypeError, KeyError, NotImplementedError):
        raise InputError(f"{row.where}: the input is no list of messages or turns; correct it.") from None
    history = [message.model_dump(exclude_none=True) for message in earlier]
    return last.text, fields | row.fields | {"messages": history}


def _a_hook_takes_the_case(cohort: Cohort) -> bool:
    hooks = {cohort.reset: 0, cohort.interrupt_function: 1}
    return any(
        callable(hook := load_object(reference, cohort.folder))
        and len(inspect.signature(hook).parameters) > others
        for reference, others in hooks.items()
        if reference
    )


def _judge_of(cohort: Cohort, rows: Sequence[CaseRow]) -> tuple[Callable[..., Any], str, str]:
    """The judge of answers, a phrase that names it, and a digest of it."""
    spec = cohort.judge
    if spec and spec.function:
        judge = _users_judge(spec.function, cohort.folder)
        return judge, spec.function, fingerprint(spec.function, cohort.folder)
    model = (spec.model or cohort.model) if spec else None
    if model and model.scripted:
        raise InputError('A model judge needs a real model; add model = "provider:name" under [judge].')
    if spec and spec.rubric and model:
        name = f"the model {model.name}, with a rubric"
        return partial(meets_rubric, rubric=spec.rubric), name, digest([name + spec.rubric])
    for row in rows:
        if row.expected is None and not (row.expected_calls or row.forbidden_calls):
            raise InputError(
                f"{row.where} has no expected answer; add one, or expected_calls or forbidden_calls, "
                "or give the cohort a `judge`."
            )
    name = "the default judge, which looks for the expected words or value"
    if model:
        return asks_when_unsure, f"{name}, with {model.name} where it cannot tell", _DEFAULT_JUDGE
    return holds_expected, name, _DEFAULT_JUDGE


def _users_judge(reference: str, folder: Path | None) -> Any:
    judge = load_object(reference, folder)
    known = ("input", "expected", "case", *_FROM_THE_EPISODE)
    try:
        inspect.signature(judge).bind("", **dict.fromkeys(asked_for(judge, known)))
    except TypeError as error:
        raise InputError(
            f"{reference}: {error}; a judge takes the answer, then any of {', '.join(known)}."
        ) from None
    return judge


def _with_ids(rows: Sequence[CaseRow]) -> list[CaseRow]:
    """A case without an id is named after its input, so that adding or sorting rows renames no case."""
    named: dict[str, CaseRow] = {}
    copies: Counter[str] = Counter()
    for row in rows:
        if not (name := row.id):
            text = row.input if isinstance(row.input, str) else stable_json(row.input)
            words = "-".join(re.findall(r"\w+", text[:200].lower())[:4])[:24]
            if row.config or row.fields:  # One request is another case for another customer.
                text += stable_json([row.config, row.fields])
            name = f"{words or 'case'}-{digest([text])[:6]}"
            copies[name] += 1
            name += f"-{copies[name]}" if copies[name] > 1 else ""
        if name in named:
            raise InputError(
                f"{row.where} has the id '{name:.60}', as an earlier one does; give each its own."
            )
        named[name] = replace(row, id=name)
    return list(named.values())
