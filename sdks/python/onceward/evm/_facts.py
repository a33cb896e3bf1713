"""What a chain and its transactions give back."""

from dataclasses import dataclass
from typing import Any

from .._errors import AlreadyDone, OncewardError
from .._native import checksummed


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))


@dataclass(frozen=True)
class Log:
    """An event that a transaction emits."""

    address: str
    topics: list[bytes]
    data: bytes


@dataclass(frozen=True)
class Simulation:
    """What a transaction would return, need and emit on the latest block. Some nodes cannot tell its `logs`."""

    output: bytes
    gas: int
    logs: list[Log] | None


@dataclass(frozen=True)
class Receipt:
    """A transaction that is in a block. `gas_price` is in wei."""

    hash: str
    nonce: int
    block_number: int
    block_hash: str
    gas_used: int
    gas_price: int
    logs: list[Log]


@dataclass(frozen=True)
class Unsigned:
    """What a signer is to sign: the `hash`, or the `fields`, which are as `eth_account` takes them."""

    hash: bytes
    fields: dict[str, Any]


class Unreadable(OncewardError):
    """The node cannot be reached, is on another chain, or gives no answer that makes sense."""

    code = "chain_unreadable"


class TransactionError(OncewardError):
    """The transaction has not done what it was meant to, and never will."""

    code = "transaction_failed"


class Refused(TransactionError):
    """It was never signed: its simulation, its sender's balance or its signer stood in the way."""

    code = "transaction_refused"


class Replaced(TransactionError):
    """Another transaction has spent its nonce."""

    code = "transaction_replaced"


class Reverted(TransactionError):
    """It is in a block, and did nothing but pay for its gas."""

    code = "transaction_reverted"

    def __init__(self, message: str, receipt: Receipt | None = None) -> None:
        super().__init__(message)
        self.receipt = receipt


def _logs(logs: list[dict[str, Any]]) -> list[Log]:
    return [Log(checksummed(log["address"]), list(map(_bytes, log["topics"])), _bytes(log["data"])) for log in logs]


def read_simulation(it: dict[str, Any]) -> Simulation:
    return Simulation(_bytes(it["output"]), it["gas"], None if it["logs"] is None else _logs(it["logs"]))


def read_unsigned(it: dict[str, Any]) -> Unsigned:
    amounts = {name: int(it["fields"][name], 16) for name in ("value", "maxFeePerGas", "maxPriorityFeePerGas")}
    return Unsigned(_bytes(it["hash"]), {"type": 2} | it["fields"] | amounts)


def read_fate(it: Any) -> Receipt:
    """The receipt of a transaction that has succeeded. Any other fate is raised."""
    if not isinstance(it, dict) or "status" not in it:
        raise AlreadyDone(f"a person has said that this transaction happened, as {it!r:.200}")
    if it["status"] == "refused":
        raise Refused(it["reason"])
    if it["status"] == "replaced":
        raise Replaced(f"nonce {it['nonce']} has been spent by another transaction")
    plain = {name: it[name] for name in ("hash", "nonce", "block_number", "block_hash", "gas_used")}
    receipt = Receipt(**plain, gas_price=int(it["gas_price"], 16), logs=_logs(it["logs"]))
    if it["status"] != "succeeded":
        raise Reverted(f"transaction {receipt.hash} reverted in block {receipt.block_number}", receipt)
    return receipt
