"""An agent that keeps a quarter of its ether in a hot wallet, by moving the rest to a vault.

    anvil --block-time 1                             # a local chain, which prints funded accounts and their keys
    export NODE_URL=http://127.0.0.1:8545 HOT_KEY=0x… VAULT=0x…
    python examples/rebalance.py                     # it plans a transfer, and asks for approval
    onceward answer rebalance QUESTION_ID true
    python examples/rebalance.py

Change either balance before the last command, and the approved transfer is never sent: the agent plans another, and
asks again. Kill it at any moment, and it still sends each transfer once.
"""

import contextlib
import os
import sys
from dataclasses import dataclass

import onceward as ow
from onceward import evm

HOT_PERCENT = 25
# Less than this is not worth its fee.
LEAST_WEI = 10**16

chain = evm.Chain(os.environ["NODE_URL"], chain_id=int(os.environ.get("CHAIN_ID", "31337")))
wallet = evm.Wallet(chain, key=os.environ["HOT_KEY"], confirmations=2, poll=0.5)
vault = os.environ["VAULT"]


@dataclass
class Holdings:
    hot: int
    vault: int


def read(believed: Holdings | None = None) -> Holdings:
    if chain.pending(wallet.address):
        raise evm.Unreadable("the hot wallet has transactions pending, so its balance is about to change")
    return Holdings(hot=chain.balance(wallet.address), vault=chain.balance(vault))


@ow.step(retries=3)
def look() -> Holdings:
    return read()


@ow.step
def plan(holdings: Holdings) -> int:
    """How many wei to move. A model could decide this."""
    return holdings.hot - (holdings.hot + holdings.vault) * HOT_PERCENT // 100


def turn(holdings: Holdings) -> Holdings | ow.Done[Holdings]:
    excess = plan(holdings)
    if excess < LEAST_WEI:
        return ow.Done(holdings)
    # After any of these nothing has moved, and the next turn plans afresh.
    with contextlib.suppress(ow.Stale, evm.Refused, evm.Replaced):
        wallet.send(vault, value=excess, approval=True)
    return look()


@ow.agent
def rebalancer() -> str:
    holdings = ow.loop(turn, look(), reconcile=read, max_age=60)
    return f"{holdings.hot / 10**18:.2f} ether is hot, and {holdings.vault / 10**18:.2f} is in the vault"


if __name__ == "__main__":
    try:
        print(ow.Runtime().run("rebalance", rebalancer))
    except ow.Waiting as waiting:
        sys.exit(str(waiting))
