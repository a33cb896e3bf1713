"""Transactions on Ethereum and its kin, as effects; and readers of balances, for `reconcile`."""

from ._chain import Chain
from ._facts import Log, Receipt, Refused, Replaced, Reverted, Simulation, TransactionError, Unreadable, Unsigned
from ._wallet import Wallet

__all__ = [
    "Chain",
    "Log",
    "Receipt",
    "Refused",
    "Replaced",
    "Reverted",
    "Simulation",
    "TransactionError",
    "Unreadable",
    "Unsigned",
    "Wallet",
]
