"""What shapes an app besides its code: its models, the variables that it reads, and its prompt files.

Each is found from the app's own statements, so nothing has to run. A key, an address or a log level may
change between two starts without making it another app, and is left out.
"""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langgraph.pregel import Pregel
from pydantic import BaseModel

from handoff_gate_evals.secrets.names import is_secret
from handoff_gate_harness.models.metered import full_name
from handoff_gate_harness.user_code.fingerprints import Dependency, digest
from handoff_gate_harness.user_code.references import held_by, is_users_function

REWRITTEN = "rewritten"
"""Stands for the digest of a file that has changed in the course of a run. It is data, and no prompt."""
MOST_FILES = 200
MOST_FILE_BYTES = 1_000_000
_TEXT_FILE = re.compile(r"\.(md|txt|prompty?|j2|jinja2?|tmpl|mustache|ya?ml|toml|ini|json|xml)$")
_READS_VARIABLES = re.compile("environ|getenv|Settings")
_BUILDS_A_PATH = re.compile(r"Path|path|open\(|__file__|glob|Loader|\.read|\w / ")
_PLUMBING = re.compile(
    r"(?i)(^|_)(log|logging|debug|verbose|port|host|ur[il]|endpoint|dsn|dir|path|home|tracing|timeout)(_|$)"
)
_MODEL_OPTIONS = ("temperature", "top_p", "max_tokens", "reasoning_effort", "reasoning", "thinking")


def settings_of(app: object, code: Sequence[Dependency], label: str) -> dict[str, str]:
    """Digests of the app's models and settings, by what a message should call each."""
    parts, models = {}, set()
    named: dict[str, Any] = {name: os.environ.get(name) for name in _variables(code)}
    for value in held_by(app, *(each.value for each in code)):
        if isinstance(value, BaseChatModel):
            models.add(f"{full_name(value)} {[getattr(value, name, None) for name in _MODEL_OPTIONS]}")
        elif isinstance(value, BaseModel) and any(
            kind.__name__ == "BaseSettings" for kind in type(value).__mro__
        ):
            named |= {name: each for name, each in value if isinstance(each, str | int | float)}
    for name, value in named.items():
        if not _PLUMBING.search(name) and "://" not in str(value) and not is_secret(name, value):
            parts[f"the setting {name}"] = digest([repr(value)])
    return parts | ({f"the model of {label}": digest(sorted(models))} if models else {})


def prompt_files(code: Sequence[Dependency], folder: Path) -> dict[str, Path]:
    """The text files that the code names, or whose folder it names, by their path from `folder`."""
    found: set[Path] = set()
    for dependency in code:
        home = Path(dependency.file or "").resolve().parent
        for name in _file_names(dependency):
            for place in {home, home.parent, folder, Path.cwd()}:
                with suppress(OSError, ValueError):  # Most texts are no paths, and some could not be.
                    found.update(_text_files((place / name).resolve(), home))
    return {f"the file {os.path.relpath(path, folder)}": path for path in sorted(found)[:MOST_FILES]}


def file_digest(path: Path) -> str:
    try:
        return digest([path.read_text(errors="replace")])
    except OSError:
        return "unreadable"


def words_in(code: Sequence[Dependency], objects: Sequence[object]) -> set[str]:
    """Every word of the code and of what the `objects` hold, to tell that a name is never mentioned."""
    texts = {ast.unparse(statement) for each in code for statement in each.statements}
    for value in held_by(*objects):
        if isinstance(value, FunctionType) and is_users_function(value):
            texts |= {value.__name__, *value.__code__.co_names, str(value.__code__.co_consts)}
        elif isinstance(value, Pregel):
            texts.update(value.channels)
        elif isinstance(value, str):
            texts.add(value)
    return {word for text in texts for word in re.findall(r"[\w-]+", text)}


def _variables(code: Sequence[Dependency]) -> Iterator[str]:
    for statement in (statement for each in code for statement in each.statements):
        if _READS_VARIABLES.search(ast.unparse(statement)):
            yield from (text for text in _texts(statement) if re.fullmatch(r"[A-Z][A-Z\d_]+", text))
            # A class of settings reads a variable for each of its fields.
            fields = (
                each.target for each in getattr(statement, "body", ()) if isinstance(each, ast.AnnAssign)
            )
            yield from (each.id.upper() for each in fields if isinstance(each, ast.Name))


def _file_names(dependency: Dependency) -> Iterator[str]:
    if isinstance(dependency.value, Path):
        yield str(dependency.value)
    for statement in dependency.statements:
        may_name_folders = _BUILDS_A_PATH.search(ast.unparse(statement))
        for text in _texts(statement):
            if (
                "\n" not in text
                and text.strip("./")
                and (may_name_folders or "/" in text or _TEXT_FILE.search(text))
            ):
                yield text


def _texts(statement: ast.stmt) -> Iterator[str]:
    constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
    return (value for value in constants if isinstance(value, str))


def _text_files(path: Path, home: Path) -> list[Path]:
    """A folder that holds the code itself is no folder of prompts."""
    is_folder = path.is_dir() and not home.is_relative_to(path) and path.is_relative_to(home.parent)
    paths = islice(sorted([*path.glob("*"), *path.glob("*/*")]), MOST_FILES) if is_folder else [path]
    files = (each for each in paths if _TEXT_FILE.search(each.name) and each.is_file())
    return [each for each in files if each.stat().st_size <= MOST_FILE_BYTES]
