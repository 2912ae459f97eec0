"""Imports what a cohort file names."""

import importlib
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from handoff_gate_cohorts.cohort import Given
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.transient import is_transient
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.secrets import Secrets

_FILES: dict[Path, ModuleType] = {}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OURS = re.compile(r"handoff_gate(_(cohorts|evals|graphs|harness))?")


def load_object(reference: str, folder: Path | None = None) -> Any:
    """Imports `module:name` or `path/to/file.py:name`, looking in `folder` and in the working directory."""
    if isinstance(reference, Given):
        return reference.value
    module, name = locate(reference, folder)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise InputError(f"Cannot load '{reference}' ({error}); name something that it defines.") from error


@contextmanager
def blamed_on(reference: str | None) -> Iterator[None]:
    """A hook or a factory that fails says nothing about the agent. Unless it is an outage, it would recur."""
    try:
        yield
    except (InputError, InfrastructureError):
        raise
    except (Exception, SystemExit) as error:
        failure = f"{reference} raised {Secrets().describe(error)}"
        if is_transient(error):
            raise InfrastructureError(failure) from error
        raise InputError(f"{failure}; mend it.") from error


def locate(reference: str, folder: Path | None) -> tuple[ModuleType, str]:
    """The module of a reference, and the name in it."""
    places = [path for path in (folder, Path.cwd()) if path]
    sys.path += [str(path) for path in places if str(path) not in sys.path]
    source, _, name = reference.rpartition(":")
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source), name
        paths = [(place / Path(source).expanduser()).resolve() for place in places]
        return _import_file(next(filter(Path.is_file, paths), paths[0])), name
    except (Exception, SystemExit) as error:  # A user's module can raise anything.
        raise InputError(
            f"Cannot load '{reference}' ({Secrets().describe(error)}); give ./file.py:name, or module:name "
            "for a module that is installed, lies here or lies beside a cohort file, and see that it imports."
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Imports a file as Python would from the top of its package, so that its own imports work."""
    if path not in _FILES:
        path.stat()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        # Two versions of an app hold modules of the same names, and each must get its own.
        for name, module in list(sys.modules.items()):
            file = own_file(module)
            top = name.partition(".")[0]
            is_from_elsewhere = file and not file.is_relative_to(root / top) and file.parent != root
            if is_from_elsewhere and PathFinder.find_spec(top, [str(root)]):
                del sys.modules[name]
        parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
        sys.path.insert(0, str(root))
        try:
            importlib.invalidate_caches()
            module = importlib.import_module(".".join(parts))
        finally:
            sys.path.append(sys.path.pop(sys.path.index(str(root))))
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"a library is also called {parts[0]}, so rename yours")
        _FILES[path] = module
    return _FILES[path]


def own_file(module: Any) -> Path | None:
    """The source file of a module, unless that belongs to Python, to a library or to this program."""
    about = getattr(module, "__dict__", {})
    file = about.get("__file__")
    return Path(str(file)) if is_users(about.get("__name__", ""), file) else None


def is_users(name: str, file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".py") or _OURS.fullmatch(name.partition(".")[0]):
        return False
    return not file.startswith(_STANDARD_LIBRARY) and not re.search("(site|dist)-packages", file)
