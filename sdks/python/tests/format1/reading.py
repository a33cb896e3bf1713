"""Reading a bundle by `docs/format.md` alone, and a store by the public API alone."""

import itertools
import json

import cbor2
import zstandard


def entries_of(bundle):
    """The signed fields of each entry by their labels, and its stored payload if it has one."""
    at = 18
    while size := int.from_bytes(bundle[at : at + 4], "big"):
        if entry := cbor2.loads(bundle[at + 4 : at + 4 + size]).get("entry"):
            yield cbor2.loads(cbor2.loads(entry["envelope"]).value[2]), entry.get("payload")
        at += 4 + size


def unpacked(payload):
    return zstandard.ZstdDecompressor().decompressobj().decompress(payload[1:]) if payload[0] & 1 else payload[1:]


def _fields(view, names):
    return {name: getattr(view, name) for name in names.split()}


def contents(rt, chunks):
    """All runs, streams and records as JSON, without what changes by itself. `chunks` has each stream's length."""
    found = {}
    for id in sorted(summary.id for summary in rt.list()):
        run = rt.get(id)
        now = run.snapshot()
        found[f"run/{id}"] = _fields(now, "agent queue status parent input state files result error") | {
            "spent": _fields(now.spent, "usd tokens"),
            "waits": [_fields(wait, "id kind name") for wait in now.waits],
        }
        for entry in run.entries():
            found[f"run/{id} entry {entry.seq}"] = _fields(entry, "time kind actor principal epoch settles data")
        for chunk in itertools.islice(run.stream(), chunks.get(id, 0)):
            found[f"run/{id} chunk {chunk.cursor}"] = _fields(chunk, "call name value superseded")
    for record in sorted(rt.records.list().items, key=lambda record: record.id):
        found[f"record/{record.id}"] = _fields(
            rt.records.get(record.id),
            "status intent principal owner performer contract contract_version criteria ref parent children runs "
            "created deadline progress completion verdict waiting_on",
        )
    return json.loads(json.dumps(found, default=str))
