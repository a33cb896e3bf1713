"""Sending transactions."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from .._call import off_the_loop
from .._context import InCall, current
from .._effect import effect
from .._errors import Invalid, Retry
from .._modes import AWAITING, BLOCKING, Mode, complete, is_async
from .._native import Account, Sending, checksummed
from .._options import Duration, millis, text
from .._values import encode_error
from ._chain import Chain, whole
from ._facts import Receipt, Refused, Simulation, Unsigned, read_fate, read_simulation, read_unsigned

_Expect = Callable[[Simulation], object]


class Unsettled(Exception):
    """An attempt has ended before the chain said what came of its transaction."""


class Wallet:
    """One account on one chain. Any number of runs and workers may send from it at once.

    Args:
        key: Its private key, in hex. That stays in this process.
        address: Or else its address, with
        sign: `sign(unsigned)`, which returns a signature of 65 bytes, or the whole signed transaction.
        confirmations: How many blocks deep a transaction must be, counting its own, before the agent hears of it.
        max_fee_per_gas: The most that a transaction may offer, in wei. By default, four times its first offer.
        bump_after: How long one may be pending before its fee is raised. A minute by default.
        timeout: How long to wait for one before the run parks, with it in doubt. An hour by default.
        poll: How often the chain is asked. Every two seconds by default.
    """

    def __init__(
        self,
        chain: Chain,
        *,
        key: str | None = None,
        address: str | None = None,
        sign: Callable[[Unsigned], bytes | Awaitable[bytes]] | None = None,
        confirmations: int | Literal["finalized"] = "finalized",
        max_fee_per_gas: int | None = None,
        bump_after: Duration | None = None,
        timeout: Duration | None = None,
        poll: Duration | None = None,
    ) -> None:
        if not isinstance(chain, Chain):
            raise Invalid("a wallet's chain must be a Chain")
        if not (sign is None if key is not None else callable(sign) and address is not None):
            raise Invalid("a wallet needs either a key, or an address and a function to sign")
        if isinstance(confirmations, str) and confirmations != "finalized":
            raise Invalid('confirmations must be a number of blocks, or "finalized"')
        spans = {"bump_after": bump_after, "timeout": timeout, "poll": poll}
        self._account = Account(
            None if key is None else text("a private key", key),
            None if address is None else text("an address", address),
            None if confirmations == "finalized" else whole("confirmations", confirmations, 32, least=1),
            None if max_fee_per_gas is None else whole("max_fee_per_gas", max_fee_per_gas, 128, least=1),
            [millis(option, span, least=1) for option, span in spans.items()],
        )
        self.chain, self.address, self._sign, self.aio = chain, self._account.address, sign, AsyncWallet(self)

    def send(
        self,
        to: str,
        *,
        value: int = 0,
        data: bytes | str = b"",
        gas: int | None = None,
        expect: _Expect | None = None,
        once: str | None = None,
        approval: bool = False,
        name: str = "transaction",
    ) -> Receipt:
        """An effect that sends a transaction at most once, and waits to see what comes of it.

        Raises `Refused`, `Reverted` or `Replaced` if it does not succeed.

        Args:
            value: The wei that go with it.
            data: Its call data, as bytes or in hex.
            gas: Its gas limit. By default, a fifth more than its simulation needs.
            expect: `expect(simulation)` must be true for it to be signed.
            once: A business key, under which only one transaction is signed in all runs.
            approval: Whether a person must first approve it.
            name: What the effect is recorded as.
        """
        if self._sign is not None and is_async(self._sign):
            raise Invalid("this wallet's signer is async; await wallet.aio.send instead")

        transaction = self._transaction(to, value, data, gas)

        # An effect records the arguments that its function names.
        def attempt(chain_id: int, sender: str, to: str, value: str, data: str, gas: int | None) -> dict[str, Any]:
            return complete(self._attempt(BLOCKING, transaction, expect))

        return read_fate(self._effect(attempt, name, once, approval)(**transaction))

    def _effect(self, attempt: Callable[..., Any], name: str, once: str | None, approval: bool) -> Callable[..., Any]:
        keyed, timeout = self._account.terms
        key = None if once is None else lambda *_, **__: once
        declare = effect(name=name, keyed=keyed, timeout=timeout, retries=0, once=key, approval=approval, fails=Refused)
        return declare(attempt)

    def _transaction(self, to: str, value: int, data: bytes | str, gas: int | None) -> Any:
        try:
            data = bytes.fromhex(data.removeprefix("0x")) if isinstance(data, str) else bytes(memoryview(data))
        except (ValueError, TypeError):
            raise Invalid("data must be bytes, or hex") from None
        fields = {
            "chain_id": self.chain.chain_id,
            "sender": self.address,
            "to": checksummed(text("an address", to)),
            "value": str(whole("value", value, 256)),
            "data": data.hex(),
            "gas": None if gas is None else whole("gas", gas, 53, least=1),
        }
        return json.loads(self._account.recorded(json.dumps(fields)))

    async def _attempt(self, mode: Mode, transaction: dict[str, Any], expect: _Expect | None) -> dict[str, Any]:
        here = current.get()
        assert isinstance(here, InCall) and here.execution is not None and here.key is not None
        sending = self._account.send(self.chain._node, here.execution, here.key, json.dumps(transaction))
        try:
            while True:
                ((kind, content),) = json.loads(await mode.wait(sending.next())).items()
                if kind == "result":
                    return dict(content)
                if kind not in ("sign", "judge"):
                    raise {"refused": Refused, "retry": Retry, "doubt": Unsettled}[kind](content)
                try:
                    await self._answer(mode, sending, kind, content, expect)
                except Exception as trouble:
                    failure = encode_error(here.drive.store, trouble)
                    sending.decline(f"{failure.name}: {failure.message}")
        finally:
            sending.close()

    async def _answer(self, mode: Mode, sending: Sending, kind: str, content: Any, expect: _Expect | None) -> None:
        async def ask(function: Callable[[Any], Any], argument: object) -> Any:
            call = functools.partial(function, argument)
            if not mode.ordered and is_async(function):
                raise Invalid("it is async; await wallet.aio.send instead")
            answer = await off_the_loop(call) if mode.ordered else call()
            if inspect.isawaitable(answer):
                raise Invalid("it returned something to await; make it an async def, and use wallet.aio.send")
            return answer

        if kind == "sign" and self._sign is not None:
            sending.agree(bytes(memoryview(await ask(self._sign, read_unsigned(content)))))
        elif expect is None or await ask(expect, read_simulation(content)):
            sending.agree(None)
        else:
            sending.decline("")


class AsyncWallet:
    """The twin of a wallet, for asyncio."""

    def __init__(self, wallet: Wallet) -> None:
        self._wallet = wallet

    async def send(
        self,
        to: str,
        *,
        value: int = 0,
        data: bytes | str = b"",
        gas: int | None = None,
        expect: _Expect | None = None,
        once: str | None = None,
        approval: bool = False,
        name: str = "transaction",
    ) -> Receipt:
        """The twin of `Wallet.send`."""
        wallet, transaction = self._wallet, self._wallet._transaction(to, value, data, gas)

        async def attempt(chain_id: int, sender: str, to: str, value: str, data: str, gas: int | None) -> Any:
            return await wallet._attempt(AWAITING, transaction, expect)

        return read_fate(await wallet._effect(attempt, name, once, approval)(**transaction))
