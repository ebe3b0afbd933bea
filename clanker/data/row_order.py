"""Which tokens a row holds: a pure function of its number and the seed.

An epoch is the stream cut into rows, in an order of its own. The last row wraps around, so no
token is dropped. Any row costs one read, however far into the run it is. A stream with
conversations is cut where `conversation_rows` says, so that answers stay with their prompts.
"""

import math

from clanker.data.conversation_rows import ConversationRows, conversation_rows
from clanker.data.long_documents import LongDocuments
from clanker.data.rows import Rows
from clanker.data.shards import TokenStream
from clanker.serialization.hashes import derive_seed

_ROUNDS = 6


def permute(index: int, count: int, key: int) -> int:
    """A permutation of range(count) that needs no table: a Feistel network with cycle walking."""
    half_bits = max(math.ceil((count - 1).bit_length() / 2), 1)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (derive_seed(key, round_number, right) & mask)
        index = left << half_bits | right
        if index < count:
            return index


def rows_per_epoch(stream: TokenStream | LongDocuments, row_len: int) -> int:
    if stream.has_conversations:
        return len(conversation_rows(stream, row_len))
    return math.ceil(len(stream) / row_len)


def epoch_tokens(stream: TokenStream, row_len: int) -> int:
    """Padding included, as a run counts them."""
    if stream.has_conversations:
        return len(ConversationRows(stream, row_len)) * row_len
    return rows_per_epoch(stream, row_len) * row_len


def read_row(stream: TokenStream | LongDocuments, row: int, row_len: int, seed: int) -> Rows:
    count = rows_per_epoch(stream, row_len)
    epoch, index = divmod(row, count)
    place = permute(index, count, derive_seed("rows", seed, epoch))
    if stream.has_conversations:
        return conversation_rows(stream, row_len).read(place)
    return stream.read(place * row_len, row_len)
