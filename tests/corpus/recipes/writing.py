"""Checks a launch against its PTX, and writes its folder."""

import re
import shutil

import numpy as np
import yaml

from recipes import CORPUS, SCRATCH
from recipes.buffers import FP8, Buffer, check_tolerance, rounded, stored
from recipes.compilers import run


def strip_debug(ptx):
    ptx = re.sub(r"^\s*\.section\s+\.debug\w*\s*\{.*?\}", "", ptx, flags=re.S | re.M)
    ptx = re.sub(r"^[ \t]*\.(loc|file)\s.*\n", "", ptx, flags=re.M)
    assert not re.search(r"\.debug|(?<![/\w])/\w+/", ptx), "debug data or a path is left"
    return "\n".join(line.rstrip() for line in ptx.strip().splitlines()) + "\n"


def opcodes(ptx):
    body = re.sub(r"//.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    start = r"^(?:[\s{}]|[$\w]+:(?!:))*(?:@!?%?\w+\s+)?([a-z][\w.:]*)"
    return {m.group(1) for statement in body.split(";") if (m := re.match(start, statement))}


def number(x):
    """Floats always get a decimal point: YAML 1.1 reads 1e-3 as a string."""
    text = repr(x)
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


def write_case(name, launch):
    folder = CORPUS / "cases" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    ptx = strip_debug(launch.ptx)
    (folder / "kernel.ptx").write_text(ptx)
    for pattern in launch.needs:
        assert re.search(pattern, ptx, re.S), f"{name}: nothing matches {pattern}"

    target = re.search(r"^\.target (\w+)", ptx, re.M).group(1)
    log = run("ptxas", "-v", f"-arch={target}", str(folder / "kernel.ptx"), "-o", SCRATCH.name + "/out.cubin")
    complaints = re.findall(".*(?:warning|Performance Loss).*", log)
    assert all(launch.note and launch.note in complaint for complaint in complaints), log
    registers = int(re.search(r"Used (\d+) registers", log).group(1))
    spills = sum(map(int, re.findall(r"(\d+) bytes spill", log)))

    ((entry, params),) = re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.S)
    params = params.split(",")
    assert len(params) == len(launch.args), f"{name}: {len(params)} params, {len(launch.args)} args"
    grid, block = (([*list(v), 1, 1])[:3] for v in (launch.grid, launch.block))
    required = re.search(r"\.reqntid (\d+)", ptx)
    assert not required or block == [int(required.group(1)), 1, 1]
    assert launch.shared == 0 or ".extern .shared" in ptx

    buffers, args = {}, []
    for param, arg in zip(params, launch.args, strict=False):
        if isinstance(arg, dict):
            b = buffers[arg["tensor_map"].name] = arg["tensor_map"]
            assert param.strip().endswith("[128]"), param
            args.append(f"{{tensor_map: {b.name}, box: {arg['box']}, swizzle: {arg['swizzle']}}}")
        elif isinstance(arg, Buffer):
            assert ".u64" in param, param
            buffers[arg.name] = arg
            args.append(arg.name)
        else:
            assert re.search(r"\.f(32|64)" if isinstance(arg, float) else r"\.u(32|64)", param), param
            args.append(number(arg))

    lines = ["ptx: kernel.ptx", f"kernel: {entry}", f"grid: {grid}", f"block: {block}"]
    lines += [f"shared: {launch.shared}"] * (launch.shared > 0) + ["buffers:"]
    used = 0.0
    for b in buffers.values():
        # Some YAML 1.1 readers take these names for booleans.
        assert b.name not in ("y", "n", "on", "off", "yes", "no")
        if b.data is None:
            fields = [f"shape: {list(b.shape)}", f"dtype: {'u8' if b.dtype in FP8 else b.dtype}"]
        else:
            assert b.dtype[0] in "iu" or np.array_equal(rounded(b.data, b.dtype), b.data)
            np.save(folder / f"{b.name}.npy", stored(b.data, b.dtype))
            fields = [f"file: {b.name}.npy"] + ["dtype: bf16"] * (b.dtype == "bf16")
        if b.expect is not None:
            assert np.shape(b.expect) == tuple(b.shape)
            file = f"{b.name}.npy" if b.data is None else f"{b.name}_after.npy"
            np.save(folder / file, stored(b.expect, b.dtype))
            fields.append(f"expect: {file}")
        if b.tol:
            used = max(used, check_tolerance(b))
            fields += [f"rtol: {b.tol[0]:.1e}", f"atol: {b.tol[1]:.1e}"]
        lines.append(f"  {b.name}: {{{', '.join(fields)}}}")
    text = "\n".join(lines + ["args:"] + [f"  - {arg}" for arg in args]) + "\n"
    assert all(not isinstance(arg, str) or arg in buffers for arg in yaml.safe_load(text)["args"])
    (folder / "launch.yaml").write_text(text)

    has_expect = any(b.expect is not None for b in buffers.values())
    assert name.startswith("bug-") == bool(launch.finding) == (not has_expect)
    if launch.finding:
        (folder / "finding.txt").write_text(launch.finding + "\n")
    print(f"{name:32} {target:7} {registers:3} registers, {spills} spill bytes, {used:.2f} of tolerance")
    row = f"| `{name}` | `{launch.source}` | {target} | {registers} | {spills} | {launch.finding or ''} |"
    return row, opcodes(ptx)
