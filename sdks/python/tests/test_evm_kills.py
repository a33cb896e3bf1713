"""Transactions whose senders die, or share an account. What happened is asked of the chain."""

import itertools
import json
import signal

import pytest
from eth_account.typed_transactions import TypedTransaction
from hexbytes import HexBytes

import onceward as ow
from chains import GWEI, REVERTS
from stage import ALL_KILLS, eventually, kinds

VALUE = 1000
MOMENTS = ["before signing", "after the sync", "after the broadcast", "after inclusion"]
FATES = ["mined", "dropped", "stuck", "reverted", "replaced", "reorged"]
# The quick form has each fate once, and each moment at least once.
PAIRS = list(itertools.product(MOMENTS, FATES) if ALL_KILLS else zip(itertools.cycle(MOMENTS[::-1]), FATES[::-1]))


class Payer:
    def __init__(self, stage, node, relay):
        self.stage, self.node, self.relay = stage, node, relay

    def start(self, *runs, settings=None, **env):
        env |= {"NODE": self.relay.url, "KEY": self.node.payer.key.hex(), "SETTINGS": json.dumps(settings or {})}
        self.process = self.stage.start("payer.py", self.node.payee, *runs, **env)
        return self.process

    def finish(self, process, base_fee=None):
        with self.node.mining(base_fee):
            return self.stage.finish(process)["result"]

    def die(self, moment, run="r"):
        """Runs until it is killed before signing, as it is about to broadcast, or once the node has the bytes."""

        def meddle(method, forward):
            if method != "eth_sendRawTransaction":
                return forward()
            self.process.kill()
            if moment == "after the broadcast":
                forward()
            lost.append(method)

        lost, before, self.relay.meddle = [], self.relay.meddle, meddle
        assert self.stage.finish(self.start(run, DIE_SIGNING="1" if moment == "before signing" else "")) is None
        eventually(lambda: lost or moment == "before signing")
        self.relay.meddle = before


@pytest.fixture
def payer(stage, node, relay):
    return Payer(stage, node, relay)


def has_landed(stage):
    return stage.sql("SELECT count(*) FROM entries WHERE instr(envelope, CAST('nonce.landed' AS BLOB))") != [[0]]


@pytest.mark.parametrize(("moment", "fate"), PAIRS)
def test_a_killed_agent_pays_at_most_once_and_agrees_with_the_chain(stage, rt, node, relay, payer, moment, fate):
    """Each fate strikes once the transaction is in the pool: while the agent is dead if it can, or else after."""
    died_early = moment in MOMENTS[:2]
    if moment == "after the broadcast" or died_early:
        payer.die(moment)
        assert len(node.pool()) == (not died_early)
    process = None if moment == "after the broadcast" else payer.start("r", settings={"bump_after": 1.5})
    (first,) = eventually(node.pool)

    if fate == "reverted":
        node.ask("anvil_setCode", node.payee, REVERTS)
    if moment == "after inclusion" or fate == "reorged":
        node.mine()
        assert node.nonce() == 1
        eventually(lambda: process is None or has_landed(stage))
    if moment == "after inclusion":
        process.kill()
        process = stage.finish(process)

    # The agent must not see the chain half way through a change.
    base_fee = 3 * int(first["maxFeePerGas"], 16) // 2 if fate == "stuck" else None
    if process:
        process.send_signal(signal.SIGSTOP)
    was_reorged = node.nonce() == 1 and fate not in ("mined", "reverted")
    if was_reorged:
        node.ask("anvil_reorg", 1, [])
        assert (node.nonce(), node.balance(node.payee)) == (0, 0)
    if fate in ("dropped", "replaced"):
        node.ask("anvil_dropAllTransactions")
    if fate == "replaced":
        node.spend_nonce(0)
        node.mine()
    if fate == "stuck":
        node.ask("anvil_setNextBlockBaseFeePerGas", hex(base_fee))
        node.mine()
        assert node.nonce() == 0
    if process:
        process.send_signal(signal.SIGCONT)
    (told,) = payer.finish(process or payer.start("r"), base_fee)

    (only,) = node.mined()
    receipt = node.ask("eth_getTransactionReceipt", only["hash"])
    if fate == "replaced":
        assert (told, only["to"]) == ({"fate": "replaced"}, node.payer.address.lower())
    else:
        status = {"0x1": "succeeded", "0x0": "reverted"}[receipt["status"]]
        assert told == {"fate": status, "hash": only["hash"], "block": receipt["blockHash"]}
    assert node.balance(node.payee) == (0 if fate in ("reverted", "replaced") else VALUE)
    assert (node.nonce(), node.pool()) == (1, [])
    assert fate != "stuck" or int(only["maxFeePerGas"], 16) >= base_fee
    assert ("effect.discrepancy" in kinds(rt)) == (was_reorged and moment != "after the broadcast")
    stage.cli("verify")


@pytest.mark.parametrize("side", ["before", "after"] if ALL_KILLS else ["before"])
def test_a_kill_at_any_commit_pays_once(stage, node, payer, side):
    paid = 0
    with node.mining():
        while stage.finish(payer.start(f"r{paid}", ONCEWARD_CRASH=f"{side}:{paid + 1}")) is None:
            assert stage.finish(payer.start(f"r{paid}"))["result"][0]["fate"] == "succeeded"
            paid += 1
            assert (node.balance(node.payee), node.nonce()) == (paid * VALUE, paid)
    assert paid >= 6


def test_twenty_runs_in_four_processes_all_land_with_no_gap(anywhere, node, payer):
    processes = [payer.start(*(f"r{process}-{n}" for n in range(5))) for process in range(4)]
    with node.mining():
        told = [it for process in processes for it in payer.stage.finish(process)["result"]]
    assert {it["hash"] for it in told} == {it["hash"] for it in node.mined()}
    assert [int(it["nonce"], 16) for it in node.mined()] == list(range(20))
    assert node.balance(node.payee) == 20 * VALUE


@pytest.mark.parametrize("moment", MOMENTS[:2])
def test_a_cancelled_run_leaves_no_gap_and_its_transfer_is_never_sent(rt, node, payer, moment):
    payer.die(moment, "cancelled")
    rt.get("cancelled").cancel()
    (told,) = payer.finish(payer.start("next"))
    filler, transfer = node.mined()
    assert (filler["to"], filler["value"], transfer["hash"]) == (node.payer.address.lower(), "0x0", told["hash"])
    assert node.balance(node.payee) == VALUE


@pytest.mark.parametrize(("moment", "fate", "transfers"), [(MOMENTS[0], "replaced", 1), (MOMENTS[1], "succeeded", 2)])
def test_a_dead_run_holds_up_no_other_and_learns_what_came_of_its_nonce(node, payer, moment, fate, transfers):
    payer.die(moment, "dead")
    assert [payer.finish(payer.start(run))[0]["fate"] for run in ("next", "dead")] == ["succeeded", fate]
    assert (node.nonce(), node.balance(node.payee)) == (2, transfers * VALUE)


def test_a_transaction_stuck_at_its_cap_parks_and_goes_on_at_the_same_nonce_under_a_higher_one(stage, rt, node, payer):
    node.ask("anvil_setNextBlockBaseFeePerGas", hex(GWEI))
    process = payer.start("r", settings={"max_fee_per_gas": 5 * GWEI, "timeout": 2})
    eventually(node.pool)
    with node.mining(base_fee=20 * GWEI):
        assert stage.finish(process) == {"waits": ["doubt"]}
    offers = [TypedTransaction.from_bytes(HexBytes(raw)).as_dict() for raw in payer.relay.broadcasts]
    assert (max(it["maxFeePerGas"] for it in offers), {it["nonce"] for it in offers}) == (5 * GWEI, {0})
    assert "nonce 0" in stage.cli("show", "r")
    (told,) = payer.finish(payer.start("r", settings={"max_fee_per_gas": 50 * GWEI}), base_fee=20 * GWEI)
    assert (told["fate"], node.nonce(), node.balance(node.payee)) == ("succeeded", 1, VALUE)


def test_while_its_run_can_go_on_only_the_chain_settles_a_transaction(stage, rt, node, payer):
    assert stage.finish(payer.start("r", settings={"timeout": 0.5})) == {"waits": ["doubt"]}
    assert "onceward resume r" in stage.cli("show", "r")
    for finding in (ow.NotHappened(), ow.Happened("0xabc")):
        with pytest.raises(ow.Conflict, match="resume run r"):
            rt.get("r").settle(rt.get("r").waits[0].id, finding)
    rt.get("r").resume()
    assert payer.finish(payer.start("r"))[0]["fate"] == "succeeded"
    assert (node.nonce(), node.balance(node.payee)) == (1, VALUE)


@pytest.mark.parametrize("lie", [None, "nonce too low", "already known", "insufficient funds"])
def test_what_the_node_says_of_a_broadcast_justifies_nothing(node, relay, payer, lie):
    def meddle(method, forward):
        reply = forward()
        if method != "eth_sendRawTransaction":
            return reply
        return lie and json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": lie}}).encode()

    relay.meddle = meddle
    assert payer.finish(payer.start("r"))[0]["fate"] == "succeeded"
    assert (node.nonce(), node.balance(node.payee)) == (1, VALUE)
