"""Every number that tunes the runtime, and a switch for each of its mechanisms. None of them changes an answer.

What depends on the hardware, such as the price of a compile, belongs to the target: see `xla/target.py`.
"""

import dataclasses
import os


@dataclasses.dataclass(slots=True)
class Switches:
    """`docs/architecture.md` says what each gains. `make bench ARGS="--without each"` measures that."""

    stretches: bool = True
    whole_programs: bool = True
    drafts: bool = True
    tightening: bool = True
    forecast: bool = True
    call_replay: bool = True
    backward_replay: bool = True
    list_replay: bool = True
    grouped_updates: bool = True
    templates: bool = True
    transposes: bool = True
    kept_memory: bool = True
    yielding_threads: bool = True
    rare_collections: bool = True


on = Switches(**dict.fromkeys(os.environ.get("_LIMBER_WITHOUT", "").split(), False))

# The budget (`policy/budget.py`)

#: A loss counts only as far as it is above this share of the time, so that what is rare is never compiled.
TOLERATED_SHARE = 1 / 32
#: A compile starts once this share of its price has been lost...
FIRST_STAKE = 1 / 20
#: ...which grows by this factor with each program that the graph has had, up to the whole price.
STAKE_GROWTH = 2
#: A program takes over this many times its price after its compile began.
HEAD_START = 1.0
#: What it costs to allocate, write and read back an element that one program would not have stored.
WORK_OF_A_RESULT = 12
#: The seconds that it takes to record one call, to handle one buffer at a cut, and to set a cut up in pieces.
RECORDING, HANDLING, ROUTING = 25e-6, 8e-6, 60e-6

# Programs

#: A compile is priced by its nodes, of which so many lines of HLO make one.
LINES_IN_A_NODE = 5
#: The share of its pieces' lines that one program has. Each piece works out its own sizes and masks.
BULK_LEFT_IN_ONE = 0.4
#: The most nodes in a stretch, and in a whole program.
LARGEST_STRETCH, LARGEST_PROGRAM = 80, 4096
#: A stretch ends where this many calls in a row have gone on in different ways.
BRANCH_CONTEXT = 5
#: `cat` and `stack` take at once this many tensors of one form, or this many that differ.
LONGEST_LIST, LONGEST_MIXED_LIST = 8, 4
#: A program with less work than this, in all or for each node, starts as a draft.
DRAFT_WORK, DRAFT_WORK_FOR_A_NODE = 500_000, 8192
#: A program that runs for this many seconds is worth starting early, if this many calls are still to be recorded.
LONG_RUN, LEAST_CALLS_TO_OVERLAP = 0.8e-3, 16
#: How many cuts back the forecast finds a leaf, and the most right guesses that it has to make before it acts.
FORECAST_MEMORY, MOST_REHEARSALS = 8, 1024
#: More scalars than this among a program's results are state, which nobody is about to read.
MOST_PREFETCHED = 4
#: A smaller buffer is not worth donating, unless a program that cannot fail replaces this many.
LEAST_DONATION, MANY_DONATIONS = 1 << 20, 64
#: To copy a table of so many bytes takes longer than a cut.
LARGE_TABLE = 1 << 23

# Capacities (`policy/capacity.py`)

#: Padding that costs no more than these seconds, or than this share of a run, is not worth a thought.
FREE_SECONDS, FREE_SHARE = 0.08e-3, 0.05
#: The factors of room to spare that are tried where it is free, for sizes and for counts.
HEADROOM, HEADROOM_FOR_COUNTS = (1, 2, 4), (1, 1.25, 1.5, 2, 4, 16)
#: The share of a run that may go on room for counts beyond what their drift and scatter call for.
SPARE_SHARE = 0.02
#: A capacity counts as nearly full from this share on.
NEARLY_FULL = 0.85
#: The factor by which a count's capacity then grows.
GROWTH_OF_COUNTS = 1.6
#: A program is heavy if this many runs cost what its compile does.
FEW_RUNS = 32
#: A count with no larger a bound gets that for its capacity, and so can never overflow.
SMALL_BOUND = 128
#: A count is remembered for between one and two times this many runs, at the least and at the most.
SHORTEST_MEMORY, LONGEST_MEMORY = 16, 4096
#: A part of an array is cut out on the device if that spares this many bytes, and three quarters of the array.
LEAST_SPARED = 1 << 16
#: A selection that is mostly padding is cropped once it has outlived this many cuts.
CUTS_UNTIL_CROPPED = 4

# Cuts (`policy/limits.py`, `device/training.py`)

#: From this many calls on, a tape that repeats itself is cut; and from this many, any tape.
SOFT_CALLS, MOST_CALLS = 2048, 32768
#: How many bytes of uploads a tape may keep alive that the program has let go of.
MOST_DEAD_BYTES = 1 << 27
#: An update of fewer weights than this, in fewer tensors than this, shares the graph of its gradients.
LEAST_UPDATED_WEIGHTS, LEAST_UPDATED_TENSORS = 1 << 14, 64

# Replays

#: A call with a longer list among its arguments is not replayed by itself.
LONGEST_KEYED = 16
#: A smaller backward pass, or a function of shorter lists, gains nothing from a replay.
LEAST_REPLAYED_NODES, LEAST_LISTED = 4, 16
#: Nor does one with fewer formulas than this for each hook or custom function that interrupts it.
LEAST_BETWEEN_PAUSES = 16
#: A backward pass earns 1, and a replay more. So misses take about a hundredth of a loop that never repeats.
EARNED_BY_REPLAY, PRICE_OF_MISS, MOST_CREDIT = 16, 128, 512
#: A function may be recorded this often, and once more for each so many calls.
FREE_RECORDINGS, CALLS_PER_RECORDING = 32, 32
#: For each function, how many signatures are kept; and from how many calls it guesses which numbers vary.
MOST_MATCHES, MOST_SAMPLES = 256, 16
#: For each operator's outline: the templates that are kept, the tries for each call, and the calls that are watched.
MOST_TEMPLATES, TEMPLATE_ATTEMPTS, TEMPLATE_POSITIONS = 16, 3, 256

# Caches (`caches.py`)

FEW_ENTRIES, CACHE_ENTRIES, MANY_ENTRIES = 64, 1 << 12, 1 << 14
#: What one generation holds: of a cache by signature in tokens, and of the cache of graphs in calls.
CACHE_TOKENS, CACHE_CALLS = 1 << 17, 1 << 15
#: More bytes of numbers take longer to hash than to check.
MOST_HASHED = 1 << 14
#: For each graph, and for each piece.
MOST_PROGRAMS, MOST_VARIANTS = 16, 256
#: Each executable takes some of the process's mappings, of which Linux allows 65,530. An optimised one takes several.
MOST_LOADED, WEIGHT_OF_OPTIMISED = 2048, 4
MOST_BYTES_ON_DISK = 2 << 30
#: After so many seconds, a wait for the compiler shows its progress.
SILENT_WAIT = 3
#: The seconds to wait for another process's compile. It may have been stopped.
LONGEST_CLAIM = 20
#: About as many objects as a tape of two thousand calls holds.
YOUNG_OBJECTS = 20_000
