import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.plugin import kit, postgres


@pytest.fixture(params=[kit.run_sync, kit.run_async], ids=["sync", "async"])
def run(request):
    return request.param


@pytest.fixture(params=[kit.agent, kit.graph], ids=["create_agent", "ToolNode"])
def build(request):
    return request.param


@pytest.fixture(params=[InMemorySaver, kit.SlowSaver], ids=["quick saver", "slow saver"])
def any_saver(request):
    return request.param()


@pytest.fixture
def bank():
    return kit.Bank()


@pytest.fixture
def events():
    return kit.Events()


@pytest.fixture(scope="session")
def new_database():
    with postgres.server() as new:
        yield new


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.full)])
def url(request, tmp_path):
    """An empty ledger."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/new folder/ledger?.db"
    return request.getfixturevalue("new_database")()
