"""Messages of 1 KB that compress about as English does, and never repeat.

They come from a seeded model of the words in this project's docs. Each word is one that follows the word before it
somewhere in the docs, or now and then any word of theirs. Without that second kind, a long chat would reuse the docs'
phrases, and compress better than real text does.

| Compressed ÷ text | zlib, each 1 KB | zstd -3, each 1 KB | zlib, 200 together | zstd -3, 200 together |
|---|---|---|---|---|
| These messages | 0.57 | 0.59 | 0.36 | 0.36 |
| The docs' own paragraphs | 0.54 | 0.56 | 0.35 | 0.36 |

Over 5,000 messages, zstd leaves 0.30. The figures move a little as the docs change, so the report prints today's.
"""

import random
import re
import zlib
from collections import defaultdict
from pathlib import Path

Message = dict[str, str]

MESSAGE_BYTES = 1024
_SHARE_OF_ANY_WORD = 0.2


def _words() -> list[str]:
    """The words of the docs' paragraphs, with their punctuation, and without code, tables, headings or links."""
    text = "\n".join(file.read_text("utf-8") for file in sorted((Path(__file__).parents[1] / "docs").rglob("*.md")))
    text = re.sub(r"(?s)```.*?```", "", text)
    text = re.sub(r"(?m)^[|#].*|\]\(.*?\)|[][`*]", "", text)
    return [word for word in text.split() if word.isascii()]


def messages(count: int) -> list[Message]:
    words, rng = _words(), random.Random(0)
    followers = defaultdict(list)
    for word, follower in zip(words, words[1:] + words[:1], strict=True):
        followers[word].append(follower)

    def text() -> str:
        word = so_far = rng.choice(words)
        while len(so_far) < MESSAGE_BYTES:
            word = rng.choice(words if rng.random() < _SHARE_OF_ANY_WORD else followers[word])
            so_far += " " + word
        return so_far[:MESSAGE_BYTES]

    # With a key called "role", LangGraph would spend time making each into an object.
    return [{"from": "assistant", "content": text()} for _ in range(count)]


def compressed_shares(count: int) -> tuple[float, float]:
    """The share of their size that zlib leaves of so many messages: one at a time, and all together."""
    texts = [message["content"].encode() for message in messages(count)]
    size = count * MESSAGE_BYTES
    return sum(len(zlib.compress(text)) for text in texts) / size, len(zlib.compress(b"".join(texts))) / size
