import json

import pytest

from handoff_gate import HandoffGate
from tests.plugin.kit import Bank, agent, ask, launch, says, thread
from tests.support.command import handoff_gate


@pytest.mark.full
def test_an_operator_lists_an_unknown_claim_and_lets_its_job_run_again(tmp_path):
    url, bank = f"sqlite:///{tmp_path}/ledger.db", Bank([KeyboardInterrupt()])

    def send():
        app = agent(says(launch("pay Alice")), [bank.launch], HandoffGate("launch", ledger=url))
        app.invoke(ask(id="m1"), thread("c\x1b[2J42"))

    with pytest.raises(KeyboardInterrupt):
        send()
    listed = handoff_gate("ledger", env={"HANDOFF_GATE_LEDGER": url, "COLUMNS": "120"}).stdout
    assert listed.startswith("Claims: 1 unknown, 0 running, 0 done.")
    assert ("pay Alice" in listed, "\x1b" in listed) == (True, False)

    (claim,) = json.loads(handoff_gate("ledger", url, "--json").stdout)["claims"]
    assert handoff_gate("ledger", url, "--not-done", claim["id"][:8]).stdout.startswith("Claims: 0 unknown")
    send()
    assert bank.paid == ["pay Alice"]
    refused = handoff_gate("ledger", url, "--done", claim["id"])
    assert (refused.returncode, "is done" in refused.stderr) == (2, True)


@pytest.mark.full
def test_a_mistyped_file_is_not_made(tmp_path):
    refused = handoff_gate("ledger", "sqlite:///leger.db", cwd=tmp_path)
    assert (refused.returncode, "no ledger at leger.db" in refused.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
