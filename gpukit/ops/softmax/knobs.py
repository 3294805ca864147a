"""What a user may set in softmax's Config."""

from gpukit.layouts import vector_widths
from gpukit.ops.knobs import CACHE_HINT, INDEX_BITS, SWITCH, Knob, Knobs, powers_of_two
from gpukit.ops.softmax.heuristics import LARGEST_FLAT_TEAM, SoftmaxConfig, SoftmaxTask
from gpukit.targets import MAX_BLOCK_THREADS, WARP

_MOST_HELD = 256  # elements in one thread; more could only spill


def softmax_knobs(task: SoftmaxTask, config: SoftmaxConfig) -> Knobs:
    indices = Knobs.of(Knob("index_bits", INDEX_BITS))
    if config.variant == "naive":
        return indices
    share = config.share
    held = share.vectors * share.width * share.rows
    common = Knobs.of(
        Knob("share.vectors", range(1, 129)),
        Knob("share.width", sorted(vector_widths(task.layouts["x"].dtype.size))),
        Knob("share.ragged", SWITCH),
        Knob("share.realigned", SWITCH),
        needs={
            f"a thread to hold at most {_MOST_HELD} elements": held <= _MOST_HELD,
            # Each element of a row's two ends takes a thread.
            "a team of at least twice the width, for ragged rows": not share.ragged or share.team >= 2 * share.width,
            "ragged=true and a team of at least four times the width, to realign": (
                not share.realigned or (share.ragged and share.team >= share.most_in_ends)
            ),
        },
    )
    teams = {
        "on-chip": Knobs.of(
            Knob("share.team", powers_of_two(1, MAX_BLOCK_THREADS)),
            Knob("share.rows", range(1, 17)),
            Knob("share.flat", SWITCH),
            needs={
                f"rows=1 for a team above {WARP}": share.rows == 1 or share.team <= WARP,
                f"a team of at most {LARGEST_FLAT_TEAM} and ragged=false, for flat rows": (
                    not share.flat or (share.team <= LARGEST_FLAT_TEAM and not share.ragged)
                ),
            },
        ),
        "cluster": Knobs.of(
            Knob("share.team", powers_of_two(2 * WARP, 8 * MAX_BLOCK_THREADS)),
            Knob("share.blocks", (2, 4, 8)),
            Knob("share.stashed", range(1025)),
            needs={
                f"team / blocks to be {WARP} to {MAX_BLOCK_THREADS}": (
                    WARP <= share.team // share.blocks <= MAX_BLOCK_THREADS
                )
            },
        ),
        "online": Knobs.of(
            Knob("share.team", powers_of_two(WARP, MAX_BLOCK_THREADS)),
            Knob("share.stashed", range(1, 1025)),
        ),
        "split": Knobs.of(
            Knob("share.team", powers_of_two(WARP, MAX_BLOCK_THREADS)),
            Knob("share.splits", powers_of_two(1, 4096)),
        ),
    }
    return teams[config.variant] | common | Knobs.of(CACHE_HINT) | indices
