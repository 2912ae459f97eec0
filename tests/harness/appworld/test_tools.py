"""AppWorld's APIs as typed tools."""

import asyncio
import re
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from langchain_core.utils.function_calling import convert_to_openai_tool

from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.suites.appworld.apis import BadArguments, api_from, read_apis
from tests.support.appworld import call, log_in


def parameter(name, **documented):
    plain = {"type": "string", "required": False, "default": None, "constraints": [], "description": ""}
    return {"name": name} | plain | documented


def api(*parameters, path="/shed/tools"):
    doc = {"app_name": "shed", "api_name": "lend", "description": "", "method": "POST", "path": path}
    return api_from(doc | {"parameters": parameters})


@pytest.mark.parametrize(
    ("documented", "schema"),
    [
        ({"type": "list[number]"}, {"type": "array", "items": {"type": "number"}}),
        ({"type": "integer | string"}, {"anyOf": [{"type": "integer"}, {"type": "string"}]}),
        ({"type": "boolean", "default": False}, {"type": "boolean", "default": False}),
        ({"constraints": ["value in ['saw', 'axe']"]}, {"type": "string", "enum": ["saw", "axe"]}),
        ({"constraints": ["value is email address"]}, {"type": "string", "format": "email"}),
        ({"constraints": ["length >= 2, <= 8"]}, {"type": "string", "minLength": 2, "maxLength": 8}),
        (
            {"type": "number", "constraints": ["value > 0.5, < 3.0"]},
            {"type": "number", "exclusiveMinimum": 0.5, "exclusiveMaximum": 3},
        ),
        (
            {"type": "integer", "default": 2**63 - 1, "constraints": [f"value >= 1.0, <= {2.0**63}"]},
            {"type": "integer", "minimum": 1},
        ),
    ],
)
def test_a_documented_parameter_becomes_json_schema(documented, schema):
    assert api(parameter("x", **documented)).schema["properties"]["x"] == schema | {"description": ""}


def test_null_means_not_given():
    lend = api(parameter("days"), parameter("to", required=True))
    assert lend.request({"days": None, "to": "Ada"})["data"] == {"to": "Ada"}
    with pytest.raises(BadArguments, match="shed__lend needs to"):
        lend.request({"to": None})


@given(st.text() | st.text("./%2Ff5eE?#a"))
def test_an_argument_in_the_path_stays_one_step_of_it(value):
    lend = api(parameter("tool", required=True), path="/shed/{tool}/lend")
    try:
        url = lend.request({"tool": value})["url"]
    except BadArguments:
        return
    _, app, step, action = unquote(unquote(url)).split("/")  # AppWorld's client decodes twice
    assert (app, action) == ("shed", "lend")
    assert step not in ("", ".", "..")
    assert not set(url) & set("?#")


@pytest.mark.full
async def test_all_457_apis_are_tools_that_providers_accept(open_task):
    async with open_task("recipe_1") as environment:
        functions = [convert_to_openai_tool(tool)["function"] for tool in environment.tools]
    assert len({function["name"] for function in functions}) == 457
    for function in functions:
        assert re.fullmatch(r"(?=.{1,64}$)[a-z_]+__\w+", function["name"])
        assert 0 < len(function["description"]) <= 1024
    every_property = {
        repr(schema): schema
        for function in functions
        for schema in function["parameters"]["properties"].values()
    }
    Draft202012Validator.check_schema({"properties": every_property})


@pytest.mark.full
async def test_arguments_arrive_as_data(open_task, tmp_path):
    proof = tmp_path / "ran"
    code = f"open({str(proof)!r}, 'w')"
    texts = [
        f'"); {code}; ("',
        f"'''\n{code}\n'''",
        f"!touch {proof}\n%reset -f",
        f"{{{code}}} ${{HOME}} \\n \\",
        "'); DROP TABLE notes; --",
        "naïve 🥕\u2028\r\n\tend",
    ]
    async with open_task("recipe_1") as environment:
        token = await log_in(environment, "simple_note")
        for number, text in enumerate(texts):
            note = {"access_token": token, "title": f"Note {number}", "content": text}
            id = (await call(environment, "simple_note__create_note", **note))["note_id"]
            stored = await call(environment, "simple_note__show_note", access_token=token, note_id=id)
            assert stored["content"] == text
    assert not proof.exists()


@pytest.mark.full
async def test_each_http_method_reaches_its_app(open_task):
    async with open_task("recipe_1") as environment:
        note = {"access_token": await log_in(environment, "simple_note"), "note_id": 1}
        await call(environment, "simple_note__update_note", **note, title="Renamed")
        assert (await call(environment, "simple_note__show_note", **note))["title"] == "Renamed"
        await call(environment, "simple_note__delete_note", **note)
        assert "409" in await call(environment, "simple_note__show_note", **note)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"amount": "lots"}, "422"),
        ({"amount": float("nan")}, ""),
        ({"amount": {"$gt": 0}}, "422"),
        ({"amount": None}, "needs amount"),
        ({"is_private": True}, "has no argument is_private. It takes"),
        ({"access_token": "[HIDDEN:token]"}, "401"),
        ({"access_token": "clé\n"}, ""),
        ({"description": "\ud83e"}, ""),
        ({"receiver_email": "nobody@example.com"}, "409"),
    ],
    ids=ascii,
)
@pytest.mark.full
async def test_a_bad_call_is_a_tool_error_and_pays_nobody(open_task, arguments, told):
    async with open_task("payback_1") as environment:
        token = await log_in(environment, "venmo")
        payment = {"access_token": token, "receiver_email": "t.okafor@example.com", "amount": 1}
        error = await call(environment, "venmo__create_transaction", **payment | arguments)
        assert isinstance(error, str)
        assert told in error
        assert await call(environment, "venmo__show_transactions", access_token=token) == []


@pytest.mark.full
async def test_a_tool_can_be_called_from_synchronous_code(open_task):
    async with open_task("recipe_1") as environment:
        tool = next(tool for tool in environment.tools if tool.name == "supervisor__show_profile")
        assert "Lindqvist" in await asyncio.to_thread(tool.invoke, {})


@pytest.mark.full
async def test_a_tool_kept_after_its_episode_cannot_touch_the_next(open_task):
    async with open_task("recipe_1") as environment:
        kept = next(tool for tool in environment.tools if tool.name == "supervisor__complete_task")
    async with open_task("recipe_1") as environment:
        with pytest.raises(InfrastructureError, match="episode is over"):
            await kept.ainvoke({})
        assert not (await environment.judge(None)).claimed_success


@pytest.mark.full
async def test_every_api_is_answered_by_its_app(open_task, starter_root):
    examples = {"integer": 1, "number": 1, "boolean": True, "array": [], "string": "x"}
    async with open_task("recipe_1") as environment:
        for each in read_apis(starter_root):
            properties = each.schema["properties"]
            arguments = {name: examples[properties[name]["type"]] for name in each.schema["required"]}
            result = await call(environment, each.name, **arguments)
            if isinstance(result, str):
                assert re.match("Response status code is (401|409|422)", result), (each.name, result)
