"""Sets the cases beside the arms' code before any is played, to catch a misspelt tool, argument or field."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from langchain_core.tools import BaseTool

from handoff_gate_evals.display.formats import listed
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.episodes.agents import ArmAgent
from handoff_gate_harness.episodes.apps import RUN_CONFIG
from handoff_gate_harness.suites.cases import Case
from handoff_gate_harness.user_code.app_settings import words_in
from handoff_gate_harness.user_code.references import held_by


def check_cases(cases: Sequence[Case], agents: Mapping[str, ArmAgent], *, has_mcp: bool) -> list[str]:
    """Raises `InputError` for what is surely a mistake, and returns a warning for what may be one."""
    if not any(case.expected_calls or case.forbidden_calls or _fields(case) for case in cases):
        return []
    own_tools = list({id(tool): tool for case in cases for tool in case.tools}.values())
    words = {name: agent.words() for name, agent in agents.items()}
    of_cases = words_in([], own_tools)
    warnings = []
    fields = dict.fromkeys(field for case in cases for field in _fields(case))
    for arm, known in words.items():
        if known is not None and (unused := [name for name in fields if name not in known | of_cases]):
            warnings.append(f"The code of {arm} never mentions {listed(unused, 10)}, which cases give it.")

    code = [each for agent in agents.values() for each in agent.users_code()]
    tools = [each for each in held_by(*code, *own_tools) if isinstance(each, BaseTool)]
    mentioned = of_cases.union(*filter(None, words.values()))
    sees_all = not has_mcp and None not in words.values()
    doubts = list(dict.fromkeys(_unknown_names(cases, tools, mentioned, sees_all=sees_all)))
    return warnings + doubts[:5]


def _fields(case: Case) -> list[str]:
    """An input with no `messages` is itself the task, and so is always used."""
    of_input = [key for key in case.input if key != "messages"] if "messages" in case.input else []
    return [*of_input, *(key for key in case.config if key not in ("configurable", *RUN_CONFIG))]


def _unknown_names(
    cases: Sequence[Case], tools: Sequence[BaseTool], mentioned: set[str], *, sees_all: bool
) -> Iterator[str]:
    """A library can add a tool that the code never names, so only a near miss is surely wrong."""
    parameters: dict[str, set[str]] = {}
    for tool in tools:
        parameters.setdefault(tool.name.casefold(), set()).update(tool.args)
    for case in cases:
        for call in (*case.expected_calls, *case.forbidden_calls):
            takes = parameters.get(call.name.casefold())
            if takes is not None:
                unknown = [name for name in call.args if name not in takes and "kwargs" not in takes]
                if unknown:
                    raise InputError(
                        f"Case {case.id}: {call.name} has no argument '{unknown[0]}'; "
                        f"it takes {listed(sorted(takes), 10) if takes else 'none'}."
                    )
            elif call.name not in mentioned:
                near = get_close_matches(call.name.casefold(), parameters, n=1, cutoff=0.8)
                if near and sees_all:
                    raise InputError(f"Case {case.id}: no arm has the tool '{call.name}'; write {near[0]}.")
                if near:
                    yield f"Cases list the tool {call.name}, but the code that can be read has {near[0]}."
                elif sees_all:
                    yield f"Cases list the tool {call.name}, which no arm's code mentions."
