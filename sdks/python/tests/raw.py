"""What a store holds, as opposed to what it shows."""

import zstandard


def payloads(stage):
    """All the payloads in the stage's SQLite store, unpacked and joined."""
    stored = [bytes.fromhex(row[0]) for row in stage.sql("SELECT payload FROM entries WHERE payload IS NOT NULL")]
    unpack = zstandard.ZstdDecompressor().decompressobj
    return b"".join(unpack().decompress(it[1:]) if it[0] & 1 else it for it in stored)
