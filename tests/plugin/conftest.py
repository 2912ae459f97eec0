import pytest

from tests.plugin import kit


@pytest.fixture(params=[kit.run_sync, kit.run_async], ids=["sync", "async"])
def run(request):
    return request.param


@pytest.fixture(params=[kit.agent, kit.graph], ids=["create_agent", "ToolNode"])
def build(request):
    return request.param


@pytest.fixture
def bank():
    return kit.Bank()


@pytest.fixture
def events():
    return kit.Events()
