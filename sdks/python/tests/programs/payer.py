"""Sends one transfer for each run that it is given, and prints what came of them."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import world
from eth_account import Account

import onceward as ow
from onceward import evm

account = Account.from_key(os.environ["KEY"])


def sign(unsigned):
    if os.environ.get("DIE_SIGNING"):
        world.die_the_first_time()
    return account.sign_transaction(unsigned.fields).raw_transaction


chain = evm.Chain(os.environ["NODE"], chain_id=31337)
settings = {"confirmations": 3, "poll": 0.02, "bump_after": 0.3} | json.loads(os.environ.get("SETTINGS", "{}"))
wallet = evm.Wallet(chain, address=account.address, sign=sign, **settings)


@ow.agent
def payer(to: str):
    try:
        receipt = wallet.send(to, value=1000, gas=50_000)
        return {"fate": "succeeded", "hash": receipt.hash, "block": receipt.block_hash}
    except evm.Reverted as reverted:
        return {"fate": "reverted", "hash": reverted.receipt.hash, "block": reverted.receipt.block_hash}
    except evm.TransactionError as error:
        return {"fate": type(error).__name__.lower()}


to, *runs = sys.argv[1:]
with ow.Runtime(lease=2) as rt, ThreadPoolExecutor(len(runs)) as pool:
    world.tell(lambda: list(pool.map(lambda run: rt.run(run, payer, to), runs)))
