"""The rows, counters and statuses of a block pool's arrays, on the host and on a GPU.

The free order is a stack of *blank* blocks, which have no key, followed by a queue of cached ones.
A hit leaves a gap in the queue. Neither is a linked list, so a GPU can change both by prefix sums.

All tables share one arena. A table that outgrows its extent moves to the top, and a full arena
is repacked, so memory follows the tables that exist.

kernels_cupy/pool_blocks.cuh repeats those that a GPU needs.
"""

# Counters.
BLOCK_SIZE, BLANKS, CACHED, QUEUE_HEAD, QUEUE_TAIL, ARENA_TOP, STAMP, DETAIL = range(8)
LISTED_BLOCKS = 8  # how many blocks the last operation left in TAKEN
NAMED_VICTIMS, SHARED = 9, 10  # on the host: ask for victims; blocks with several references
STATUS, REFUSALS, ARENA_END, WANTED, COPIES, OLD_BLANKS, OLD_TAIL = range(11, 18)  # on a GPU
COUNTERS = 18

# Rows of `blocks`. STACK, TAKEN and SOURCES are lists of blocks; the others go by block id.
REFS, HOLDS, KEYED, PLACE, STACK, TAKEN, SOURCES = range(7)
BLOCK_ROWS = 7

# Rows of `seqs`. A CAPACITY of 0 marks a closed sequence. Only the host has those from STORED on.
# A sequence with a WINDOW has in CHAIN the hash of its STORED tokens.
START, CAPACITY, LENGTH, STORED, SALT, WINDOW, CHAIN = range(7)
SEQ_FIELDS = 7
LISTED, HEIR, DUE = 7, 8, 9  # scratch of one call
SEQ_ROWS = 10
GPU_SEQ_ROWS = 15  # START, CAPACITY, LENGTH and scratch

NONE = -1  # no block, no sequence, no table; in the queue, a gap; in a table, a null block
SMALLEST_TABLE = 4

# A kernel that reports one of these has changed nothing, and leaves a number in DETAIL.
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
CANNOT_TRUNCATE = -14  # the sequence

# A GPU runs a list of int32 commands: (operation, count, payload words), then lists, then numbers.
COMMAND_HEADER = 3
END, ATTACH, EXTEND, KEY, ALLOCATE, HOLD, RELEASE_BLOCKS, EVICT = range(8)
PLAN_UPDATE, SHARE, COUNT_DYING, JUDGE_UPDATE, SETTLE, COPY_TAILS = range(8, 14)
PLAN_REPACK, MOVE_TABLES, TRUNCATE, SLIDE = range(14, 18)
WIDE = (SHARE, COUNT_DYING, SETTLE, MOVE_TABLES)  # these may run on many thread blocks
