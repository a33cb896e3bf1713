"""Wallets and chains, against a real node."""

import asyncio
import itertools
import json

import pytest
import zstandard
from eth_account import Account

import onceward as ow
from chains import CHAIN_ID, ETHER, REVERTS, Anvil
from onceward import evm
from stage import beside_a_worker, eventually, result, waits_of

# Returns the storage slot that its argument names, as `balanceOf` would.
TOKEN = "0x600435545f5260205ff3"
# Emits an event with the topic 7, and returns 42.
ANNOUNCER = "0x60075f5fa1602a5f5260205ff3"
# The most gas that EIP-7825 lets a transaction have.
CAP = 2**24


def needing(gas):
    """Code that reverts unless it has so much gas left."""
    return f"0x5a63{gas:08x}11600b57005b5f5ffd"


def failing(method, message, times=None):
    """Answers `method` with geth's code for any error, so many `times` or else always."""
    error = json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": message}}).encode()
    errors = itertools.repeat(error, times) if times else itertools.repeat(error)
    return lambda asked, forward: (asked == method and next(errors, None)) or forward()


@pytest.fixture
def chain(relay):
    return evm.Chain(relay.url, chain_id=CHAIN_ID)


@pytest.fixture
def wallet(chain, node):
    return evm.Wallet(chain, key=node.payer.key.hex(), confirmations=1, poll=0.02)


def sender(wallet, to, **options):
    return ow.agent(name="sender")(lambda: wallet.send(to, **{"value": 5} | options))


class TestSending:
    def test_by_default_the_agent_hears_only_of_what_is_final(self, rt, node, chain):
        wallet = evm.Wallet(chain, key=node.payer.key.hex(), poll=0.02)

        @ow.agent
        def careful():
            receipt = wallet.send(node.payee, value=5)
            return int(node.ask("eth_getBlockByNumber", "finalized", False)["number"], 16) - receipt.block_number

        with node.mining():
            assert rt.run("r", careful) >= 0

    def test_neither_the_key_nor_the_url_is_stored(self, stage, rt, node, relay, wallet):
        with node.mining():
            rt.run("r", sender(wallet, node.payee))
        stored = [bytes.fromhex(row[0]) for row in stage.sql("SELECT payload FROM entries WHERE payload IS NOT NULL")]
        unpacked = [zstandard.ZstdDecompressor().decompressobj().decompress(it[1:]) for it in stored if it[0] & 1]
        everything = b"".join(unpacked + stored)
        (raw,) = set(relay.broadcasts)
        assert Account.recover_transaction(raw) == node.payer.address and raw.encode() in everything
        key = bytes(node.payer.key)
        assert not any(secret in everything for secret in (key, key.hex().encode(), b"secret-of-the-url"))

    def test_an_async_signer_may_sign_the_hash_alone(self, rt, node, chain):
        async def sign(unsigned):
            return node.payer.unsafe_sign_hash(unsigned.hash).signature

        wallet = evm.Wallet(chain, address=node.payer.address, sign=sign, confirmations=1, poll=0.02)

        @ow.agent
        async def both():
            receipts = await asyncio.gather(*(wallet.aio.send(node.payee, value=value) for value in (1, 2)))
            return sorted(receipt.nonce for receipt in receipts), await chain.aio.balance(node.payee)

        with node.mining():
            assert asyncio.run(rt.aio.run("r", both)) == ([0, 1], 3)

    def test_a_business_key_sends_once_across_runs(self, rt, node, wallet):
        with node.mining():
            first, second = (rt.run(id, sender(wallet, node.payee, once="invoice-17")) for id in "ab")
        assert (first, node.balance(node.payee)) == (second, 5)

    def test_an_approval_shows_the_transaction_and_reserves_no_nonce(self, rt, node, wallet):
        (wait,) = waits_of(rt, "asks", asker := sender(wallet, node.payee, value=ETHER, approval=True))
        assert node.payee.lower() in json.dumps(wait.detail).lower() and f'"{ETHER}"' in json.dumps(wait.detail)
        with node.mining():
            assert rt.run("other", sender(wallet, node.payee)).nonce == 0
            rt.get("asks").answer(wait.id, True)
            assert rt.run("asks", asker).nonce == 1

    def test_a_nonce_that_was_used_elsewhere_is_passed_over(self, rt, node, wallet):
        node.spend_nonce(0)
        with node.mining():
            assert rt.run("r", sender(wallet, node.payee)).nonce == 1

    def test_a_node_on_another_chain_is_sent_nothing(self, rt, node, relay):
        wallet = evm.Wallet(evm.Chain(relay.url, chain_id=1), key=node.payer.key.hex())
        (wait,) = waits_of(rt, "r", sender(wallet, node.payee))
        assert wait.kind == "held" and f"on chain {CHAIN_ID}, not 1" in wait.detail["reason"]
        assert relay.broadcasts == []

    def test_a_worker_sees_a_parked_transaction_through_once_it_is_resumed(self, rt, node, chain):
        agent = sender(evm.Wallet(chain, key=node.payer.key.hex(), confirmations=1, poll=0.02, timeout=0.3), node.payee)
        assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["doubt"]
        node.mine()
        rt.get("r").resume()
        assert beside_a_worker(rt, lambda: result(rt.get("r")), agent).nonce == 0


class TestRefusing:
    def test_what_earlier_nonces_will_spend_is_not_promised_twice(self, rt, node, chain, wallet):
        hasty = evm.Wallet(chain, key=node.payer.key.hex(), poll=0.02, timeout=0.3)
        waits_of(rt, "first", sender(hasty, node.payee, value=60 * ETHER))
        with pytest.raises(evm.Refused, match="earlier nonces may spend"):
            rt.run("second", sender(wallet, node.payee, value=60 * ETHER))
        with pytest.raises(evm.Refused, match="gas"):
            rt.run("huge", sender(wallet, node.payee, gas=10**9))
        (wait,) = waits_of(rt, "third", sender(hasty, node.payee))
        assert "nonce 2 waits for nonce 0, which run first has" in wait.detail["reason"]
        with node.mining():
            rt.run("third", sender(wallet, node.payee))
        assert node.balance(node.payee) == 60 * ETHER + 5

    def test_an_old_decision_that_was_never_signed_is_not_signed_now(self, rt, node, relay, chain):
        wallet = evm.Wallet(chain, key=node.payer.key.hex(), poll=0.02, timeout=0.3)
        agent = ow.agent(name="a")(lambda: ow.loop(lambda _: wallet.send(node.payee), 0, name="turn", max_age=0.2))
        passing, relay.meddle = relay.meddle, lambda method, forward: None
        assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["held"]
        relay.meddle = passing
        with pytest.raises(evm.Refused, match="max_age"):
            rt.run("r", agent)
        assert relay.broadcasts == []

    def test_an_expectation_that_is_never_awaited_does_not_pass(self, rt, node, wallet):
        class Promise:
            def __await__(self):
                yield

        with pytest.raises(evm.Refused, match="something to await"):
            rt.run("r", sender(wallet, node.payee, expect=lambda simulation: Promise()))

    def test_the_simulation_must_show_what_is_expected(self, rt, node, relay, wallet):
        node.ask("anvil_setCode", node.payee, ANNOUNCER)
        node.mine()
        seen = []
        with pytest.raises(evm.Refused, match="does not show what was expected"):
            rt.run("no", sender(wallet, node.payee, expect=seen.append, once="order"))
        assert (int.from_bytes(seen[0].output, "big"), relay.broadcasts) == (42, [])
        with node.mining():
            receipt = rt.run("yes", sender(wallet, node.payee, expect=lambda it: it.gas > 21_000, once="order"))
        assert receipt.nonce == 0
        assert receipt.logs == seen[0].logs == [evm.Log(node.payee, [(7).to_bytes(32, "big")], b"")]

    def test_what_would_revert_or_cannot_be_paid_for_is_never_signed(self, rt, node, relay, wallet):
        with pytest.raises(evm.Refused, match=r"wei|funds"):
            rt.run("poor", sender(wallet, node.payee, value=100 * ETHER))
        node.ask("anvil_setCode", node.payee, REVERTS)
        with pytest.raises(evm.Refused, match="simulation fails"):
            rt.run("reverts", sender(wallet, node.payee))
        assert relay.broadcasts == []

    @pytest.mark.parametrize("wrong", ["key", "amount"])
    def test_a_signer_must_sign_the_very_transaction_and_its_refusal_leaves_no_gap(self, rt, node, wallet, wrong):
        def sign(unsigned):
            account, change = (Account.create(), {}) if wrong == "key" else (node.payer, {"value": 6})
            return account.sign_transaction(unsigned.fields | change).raw_transaction

        with pytest.raises(evm.Refused, match="did not sign this transaction"):
            rt.run("bad", sender(evm.Wallet(wallet.chain, address=node.payer.address, sign=sign), node.payee))
        with node.mining():
            rt.run("good", sender(wallet, node.payee))
        assert node.balance(node.payee) == 5

    def test_bad_input_is_named_and_a_key_is_not_repeated(self, chain, wallet, node):
        miscased = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAeD"
        for attempt, why in [
            (lambda: evm.Chain("ws://127.0.0.1/hunter2", chain_id=1), "must begin with http"),
            (lambda: evm.Wallet(chain, key="hunter2"), "64 hex digits"),
            (lambda: evm.Wallet(chain), "either a key"),
            (lambda: evm.Wallet(chain, key=node.payer.key.hex(), address=node.payee), "not that of the address"),
            (lambda: evm.Wallet(chain, key=node.payer.key.hex(), confirmations=0), "confirmations"),
            (lambda: wallet.send(miscased), "checksum"),
            (lambda: wallet.send(node.payee, value=1e18), "whole number"),
            (lambda: wallet.send(node.payee, value=-1), "whole number"),
            (lambda: wallet.send(node.payee, data="0xzz"), "bytes, or hex"),
            (lambda: wallet.send(node.payee, data=bytes(1 << 17)), "over the limit"),
            (lambda: wallet.send(node.payee), "outside a run"),
        ]:
            with pytest.raises(ow.Invalid, match=why) as raised:
                attempt()
            assert "hunter2" not in str(raised.value)


class TestGas:
    @pytest.fixture
    def node(self, tmp_path, request):
        capped = ["--enable-tx-gas-limit"] if getattr(request, "param", True) else []
        with Anvil(tmp_path, "--no-mining", "--hardfork", "osaka", *capped) as node:
            yield node

    def limits(self, node):
        return [(int(it["nonce"], 16), int(it["gas"], 16)) for it in node.mined()]

    def test_more_than_the_chains_cap_takes_no_nonce_and_our_margin_stops_at_it(self, rt, node, wallet):
        with pytest.raises(evm.Refused, match="EIP-7825"):
            rt.run("given", sender(wallet, node.payee, gas=CAP + 1, once="order"))
        node.ask("anvil_setCode", node.payee, needing(CAP))
        with pytest.raises(evm.Refused, match="EIP-7825"):
            rt.run("needed", sender(wallet, node.payee, once="order"))
        node.ask("anvil_setCode", node.payee, needing(15_000_000))
        with node.mining():
            rt.run("near", sender(wallet, node.payee, once="order"))
        assert (self.limits(node), node.balance(node.payee)) == ([(0, CAP)], 5)

    @pytest.mark.parametrize("node", [False], indirect=True)
    def test_a_chain_with_no_cap_is_sent_more(self, rt, node, wallet):
        node.ask("anvil_setCode", node.payee, needing(CAP))
        with node.mining():
            rt.run("given", sender(wallet, node.payee, gas=20_000_000))
            rt.run("needed", sender(wallet, node.payee))
        given, (_, needed) = self.limits(node)
        assert given == (0, 20_000_000) and needed > CAP * 1.2 and node.pool() == []

    def test_while_the_cap_is_unknown_nothing_over_it_is_signed(self, rt, node, relay, chain):
        wallet = evm.Wallet(chain, key=node.payer.key.hex(), poll=0.02, timeout=0.3)
        relay.meddle = failing("eth_sendRawTransaction", "rate limit reached")
        (wait,) = waits_of(rt, "r", sender(wallet, node.payee, gas=CAP + 1))
        assert wait.kind == "held" and "not known whether this chain takes" in wait.detail["reason"]
        assert node.payer.address not in map(Account.recover_transaction, relay.broadcasts)


class TestErrorsOfTheNode:
    @pytest.mark.parametrize("method", ["eth_call", "eth_estimateGas", "eth_simulateV1"])
    def test_one_that_passes_refuses_nothing(self, rt, node, relay, wallet, method):
        node.ask("anvil_setCode", node.payee, ANNOUNCER)
        relay.meddle = failing(method, "header not found", times=1)
        with node.mining():
            rt.run("r", sender(wallet, node.payee, expect=lambda simulation: bool(simulation.logs)))
        assert node.balance(node.payee) == 5

    def test_one_that_lasts_holds_the_run_until_it_has_passed(self, rt, node, relay, chain, wallet):
        hasty = evm.Wallet(chain, key=node.payer.key.hex(), poll=0.02, timeout=0.3)
        passing, relay.meddle = relay.meddle, failing("eth_call", "execution aborted (timeout = 5s)")
        (wait,) = waits_of(rt, "r", sender(hasty, node.payee))
        assert wait.kind == "held" and "execution aborted" in wait.detail["reason"]
        relay.meddle = passing
        with node.mining():
            assert rt.run("r", sender(wallet, node.payee)).nonce == 0

    def test_one_that_proves_a_failure_is_final_whatever_its_code(self, rt, node, relay, wallet):
        for code in ("0xfe", "0x5f56", "0x5b5f56"):
            node.ask("anvil_setCode", node.payee, code)
            with pytest.raises(evm.Refused, match="simulation fails"):
                rt.run(code, sender(wallet, node.payee))
        node.ask("anvil_setCode", node.payee, "0x")
        geths = ["execution reverted", "invalid opcode: INVALID", "gas required exceeds allowance (16777216)"]
        for n, message in enumerate(geths):
            relay.meddle = failing("eth_estimateGas", message, times=1)
            with pytest.raises(evm.Refused, match="simulation fails"):
                rt.run(f"geth-{n}", sender(wallet, node.payee))
        relay.meddle = failing("eth_simulateV1", "the method eth_simulateV1 does not exist/is not available")
        with pytest.raises(evm.Refused, match="does not show what was expected"):
            rt.run("no logs", sender(wallet, node.payee, expect=lambda simulation: bool(simulation.logs)))


class TestReading:
    def test_balances_and_pending_transactions(self, node, chain):
        token, owner = Account.create().address, node.payer.address
        node.ask("anvil_setCode", token, TOKEN)
        node.ask("anvil_setStorageAt", token, f"{int(owner, 16):#066x}", f"{2**200:#066x}")
        assert (chain.balance(owner), chain.token_balance(token, owner)) == (100 * ETHER, 2**200)
        assert (chain.token_balance(token, node.payee), chain.pending(owner)) == (0, [])
        node.spend_nonce(0)
        node.spend_nonce(1)
        eventually(lambda: chain.pending(owner) == [0, 1])
        node.mine()
        assert chain.pending(owner) == []
        with pytest.raises(evm.Unreadable, match="not an ERC-20 token"):
            chain.token_balance(node.payee, owner)

    @pytest.mark.parametrize(
        "reply", [None, b"<html>", b"{}", b'{"result": 1.5}', b'{"error": {"code": 1, "message": "secret-of-the-url"}}']
    )
    def test_a_node_that_makes_no_sense_is_unreadable_and_its_url_is_not_shown(self, node, relay, chain, reply):
        relay.meddle = lambda method, forward: reply
        with pytest.raises(evm.Unreadable, match="eth_chainId") as raised:
            chain.balance(node.payee)
        assert "secret" not in str(raised.value)
