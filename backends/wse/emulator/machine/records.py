"""The machine's state, which Python and native code share as one array of 64-bit words.

A record is known by its offset in the array, and each name here is the offset of a field in it.
"""

# The header, at offset 0.
(
    NOW,
    STOP,  # The cycle at which to return at the latest.
    EVENTS,
    ROUND_ROBIN,
    TOGETHER,  # Whether a multicast waits for all its outputs.
    SHARED_CORE,
    FUSED,
    WHEEL,  # A list of PEs to visit for each of the next few cycles: a count, then the PEs.
    WHEEL_MASK,
    WHEEL_ROW,
    VISITS,  # How many there are on the wheel.
    HEAP,  # Later visits, as pairs of a cycle and a PE.
    HEAP_SIZE,
    POKES,  # PEs that Python has changed.
    POKE_COUNT,
    NOTICES,  # For Python: a record's offset times `NOTICE_KINDS`, plus the kind.
    NOTICE_COUNT,
    FAULT_TARGET,
    FAULT_WAVELET,
    STREAMS_IN,  # How many host streams share the channels.
    STREAMS_OUT,
    STREAMED_IN,  # The channels' time so far.
    STREAMED_OUT,
    HEADER_WORDS,
) = range(24)

ENDED, ARRIVED, STREAMED, MISROUTED, NOTICE_KINDS = range(5)
# The times of host streams have this many bits of fraction.
FRACTION = 16

# A PE. Its buffers lie together: first those that its router empties, and last those of streams.
(
    ALARMS,  # A bit for each list of the wheel that holds this PE.
    BUFFERS,
    WAITING,  # A bit for each buffer that has wavelets for the router.
    STREAM_BUFFERS,
    STREAMING,  # A bit for each of those that the host is using.
    OPERATIONS,
    LIVE,  # A bit for each operation that has elements left.
    TURN,
    DUE,  # The cycle up to which a task, having run ahead, needs the core.
    STOLEN_AT,
    STEPS,
    TRAFFIC,
) = range(12)
# The links out of a router, and then the ramp up into it.
NORTH, SOUTH, EAST, WEST, DOWN, UP, LINK_COUNT = range(7)
PE_WORDS = TRAFFIC + LINK_COUNT
# The operations of a PE are one for each microthread, and then the task's own.
MAIN = 8

# A buffer: the wavelets of one colour in a router, or between the router and the core. Its ring
# has pairs of a wavelet and the cycle in which that arrives. A wavelet's high half is its origin.
(
    COUNT,
    HEAD,
    CAPACITY,
    RING,
    RING_MASK,
    DELAY,
    POPPED,  # The last cycle in which a wavelet left. Its room is free from the next.
    PUSHED,
    OWNER,
    BIT,  # In the owner's `WAITING`, or zero.
    LISTENING,  # Whether an idle core wants notice of the next wavelet.
    LINKS,
    UNSENT,  # The links that the first wavelet has yet to take.
    TARGETS,
) = range(14)
FEEDERS = TARGETS + LINK_COUNT  # The PEs to visit when it stops being full, up to a zero.
STREAM_LEFT, STREAM_PLACE, STREAM_DUE, STREAM_PERIOD, STREAM_COST, STREAM_INWARD, BUFFER_WORDS = (
    range(FEEDERS + 5, FEEDERS + 12)
)

# An operand, whose place is a buffer or an address. A shape is four pairs of extent and stride.
# In place of a stride, a fabric output has bits to set in each wavelet.
MODE, PLACE, STRIDE, VALUE, SHAPE = range(5)
OPERAND_WORDS = SHAPE + 8
SCALAR, STRIDED, NESTED, FOLDED, FABRIC = range(5)

# An operation. Its operands are the destination and three sources.
ACTION, WIDE, EXTENT, DONE, ORIGIN, DESTINATION = range(6)
FIRST, SECOND, THIRD, OPERATION_WORDS = (DESTINATION + n * OPERAND_WORDS for n in range(1, 5))
MOVE, NEGATE, ABSOLUTE, INTEGER_ADD, INTEGER_SUBTRACT, ADD, SUBTRACT, MULTIPLY, MAXIMUM, FMA = (
    range(10)
)

# The buffer that stands for a missing route. It stays empty, and a wavelet for it is a fault.
NOWHERE = HEADER_WORDS
# The record of the memory operation in hand.
SCRATCH = NOWHERE + BUFFER_WORDS
FIXED_WORDS = SCRATCH + OPERATION_WORDS
