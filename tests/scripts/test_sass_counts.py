import runpy
from pathlib import Path

executed = runpy.run_path(Path(__file__).parents[2] / "scripts" / "sass_counts.py")["executed"]


def listing(*statements):
    """A number is the PTX line of the instructions after it."""

    def text(statement):
        if isinstance(statement, int):
            return f'\t//## File ".nv_debug_ptx_txt", line {statement}'
        return statement if statement.endswith(":") else f"        /*00a0*/    {statement} ;"

    return "\n".join(map(text, statements))


def test_blocks_run_as_often_as_their_lines():
    text = listing(
        *(1, "S2R R0, SR_TID.X", "MOV R1, R0", 2, "MOV R2, RZ"),  # one was hoisted from the loop
        *(".L_x_0:", 2, "@P1 LDG.E R2, [R4.64]", "@!P0 BRA `(.L_x_1)"),
        *(3, "FSEL R2, R2, RZ, P2", "FSEL R3, R3, RZ, P2"),
        *(".L_x_1:", 2, "@P0 CALL.REL.NOINC `(.L_x_2)", "BRA `(.L_x_0)"),
        *(".L_x_2:", 1, "EXIT", ".L_x_3:", "BRA `(.L_x_3)", "NOP"),
    )
    counts = executed(text, {1: 2, 2: 20, 3: 5})
    assert (counts.in_loops, counts.total) == (4 * 20 + 2 * 5, 90 + 4 * 2)


def test_unrolled_copies_share_their_line_and_slow_paths_are_left_out():
    text = listing(
        *(1, "LDG.E R2, [R4.64]", "@P0 BRA `(.L_x_0)", "LDG.E R2, [R4.64]", "@P0 BRA `(.L_x_0)"),
        *("MOV R4, 0x80", "CALL.REL.NOINC `($__internal_0_$slowpath)", ".L_x_0:", 2, "EXIT"),
        *("$__internal_0_$slowpath:", "MUFU.RCP R3, R2", "RET.REL.NODEC R4 `(kernel)"),
    )
    assert executed(text, {1: 10, 2: 1}).total == 2 * 10 + 1
