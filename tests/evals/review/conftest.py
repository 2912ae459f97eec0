import json
from itertools import count

import pytest

from handoff_gate_evals import review
from tests.support.langfuse_apps import THRICE, App, Recorder


@pytest.fixture(scope="session")
def recorder():
    with Recorder() as running:
        yield running


@pytest.fixture
def app():
    return App()


@pytest.fixture(scope="session")
def _thrice(recorder):
    metadata = {"langfuse_session_id": "monday", "langfuse_tags": ["prod", "bills"]}
    return json.dumps(recorder.record(App().planner(*THRICE), metadata=metadata))


@pytest.fixture
def thrice(_thrice):
    """The rows of a real trace: a planner launches one worker three times, and then answers."""
    return json.loads(_thrice)


@pytest.fixture
def export(tmp_path):
    """Writes rows as JSON Lines."""
    numbers = count()

    def write(rows):
        path = tmp_path / f"export-{next(numbers)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def reviewed(export):
    return lambda rows, **options: review(export(rows), **options)
