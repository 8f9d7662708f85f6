"""The rows, counters and statuses of a block pool's arrays, on the host and on a GPU.

The free order is a stack of *blank* blocks, which have no key, followed by a queue of cached ones.
A hit leaves a gap in the queue. Neither is a linked list, so a GPU can change both by prefix sums.

All tables share one arena. A table that outgrows its extent moves to the top, and a full arena
is repacked, so memory follows the tables that exist. kernels_cupy/pool_state.cuh has the same names.
"""

# counters
BLOCK_SIZE, BLANKS, CACHED, QUEUE_HEAD, QUEUE_TAIL, ARENA_TOP, STAMP, DETAIL = range(8)
NAMED_VICTIMS = 8  # host only: when set, a kernel asks for victims and never picks them
SHARED = 9  # host only: the blocks with more than one reference
COUNTERS = 10

# Rows of `blocks`. STACK and TAKEN are lists of blocks; the others go by block id.
REFS, HOLDS, KEYED, PLACE, STACK, TAKEN = range(6)
BLOCK_ROWS = 6

# Rows of `seqs`. A CAPACITY of 0 marks a closed sequence. Only the host has STORED and SALT.
START, CAPACITY, LENGTH, STORED, SALT = range(5)
SEQ_FIELDS = 5
LISTED, HEIR, DUE = 5, 6, 7  # scratch of one call
SEQ_ROWS = 8

GAP = -1  # in the queue
SMALLEST_TABLE = 4

# A kernel that returns one of these has changed nothing, and leaves a number in DETAIL.
SHORT = -1  # blocks missing
NEEDS_ARENA = -2  # table entries wanted
NEEDS_SEQS = -3  # the sequence that lies past the arrays
NEEDS_VICTIMS = -4  # cached blocks to evict first
NOT_OPEN = -5  # the sequence
ALREADY_OPEN = -6  # the sequence
LISTED_TWICE = -7  # the sequence
NEGATIVE = -8  # the number
UNKNOWN_BLOCK = -9  # the block
NOT_HELD = -10  # the block
FREE_BLOCK = -11  # the block
NO_ROOM = -12  # the sequence whose tokens would pass its length
WRONG_SHAPE = -13  # the size that was expected
