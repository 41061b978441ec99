"""Storing values of any size in a Redis hash.

The socket's timeout covers a whole command, so a large value sent as one would never cross a slow link.
A value above `PIECE_BYTES` is therefore stored in the fields "<name>:0", "<name>:1" and so on. The field
"<name>:pieces" holds their number, and is written with the first, so that unfinished values can be deleted.
"""

from typing import Any

from trialfleet_broker.interface import PIECE_BYTES

DELETE = """
for _, name in ipairs(ARGV) do
    for index = 0, (redis.call('HGET', KEYS[1], name .. ':pieces') or 0) - 1 do
        redis.call('HDEL', KEYS[1], name .. ':' .. index)
    end
    redis.call('HDEL', KEYS[1], name, name .. ':pieces')
end
"""


def write_piece(server: Any, key: str, name: str, value: bytes, offset: int, keep_seconds: int) -> int:
    """Write the piece that starts at `offset`, and return the offset of the next."""
    fields: dict[str, object] = {name: value}
    if len(value) > PIECE_BYTES:
        piece = memoryview(value)[offset : offset + PIECE_BYTES]
        fields = {f"{name}:pieces": -(-len(value) // PIECE_BYTES), f"{name}:{offset // PIECE_BYTES}": piece}
    server.pipeline(transaction=False).hset(key, mapping=fields).expire(key, keep_seconds).execute()
    return min(offset + PIECE_BYTES, len(value))


def write(server: Any, key: str, name: str, value: bytes, keep_seconds: int) -> None:
    for offset in range(0, len(value) or 1, PIECE_BYTES):
        write_piece(server, key, name, value, offset, keep_seconds)


def read(server: Any, key: str, name: str) -> bytes | None:
    """The whole value, or `None` if any of it is missing."""
    whole: bytes | None = server.hget(key, name)
    if whole is not None or (count := server.hget(key, f"{name}:pieces")) is None:
        return whole
    pieces = []
    for index in range(int(count)):
        if (piece := server.hget(key, f"{name}:{index}")) is None:
            return None
        pieces.append(piece)
    return b"".join(pieces)
