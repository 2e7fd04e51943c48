"""Reads a compiled Triton kernel: what its main loop costs, and how its warps touch memory."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

# Opcodes of the two pipes that are narrower than the issue rate.
_ALU = {
    *("CS2R", "F2FP", "FMNMX", "FSEL", "FSET", "FSETP", "I2FP", "IABS", "IADD3", "IMNMX", "ISETP", "LEA"),
    *("LOP3", "MOV", "P2R", "PLOP3", "PRMT", "R2P", "SEL", "SHF", "VIADD", "VIMNMX"),
}
_SFU = {"F2F", "F2I", "I2F", "MUFU"}


class Instructions(NamedTuple):
    issued: float
    alu: float
    sfu: float


def main_loop(kernel: Any) -> Instructions:
    """What a thread runs in one turn of the longest loop."""
    listing = _run(kernel, triton.knobs.nvidia.nvdisasm.path, "--print-code")
    lines = re.findall(r"^(\.L_x_\d+):|/\*\w{4,}\*/\s+(?:@!?U?P\w+\s+)?(\w+)(.*?);", listing, re.MULTILINE)
    labels = {label: at for at, (label, _, _) in enumerate(lines) if label}
    loops = [
        lines[labels[target[0]] : at + 1]
        for at, (_, opcode, operands) in enumerate(lines)
        if opcode == "BRA" and (target := re.search(r"\.L_x_\d+", operands))
    ]
    opcodes = [opcode for _, opcode, _ in max(loops, key=len) if opcode]
    return Instructions(len(opcodes), *(sum(opcode in pipe for opcode in opcodes) for pipe in (_ALU, _SFU)))


def resources(kernel: Any) -> tuple[int, int]:
    """Registers a thread, and the bytes that did not fit in them."""
    usage = _run(kernel, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    found = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return int(found["REG"]), int(found["STACK"])


def warp_runs(kernel: Any, element: str) -> set[tuple[int, int]]:
    """For the loads and stores of tiles: the axis that a warp spreads along, and how many elements far."""
    code = kernel.asm["ttgir"]
    blocked = r"(#\w+) = #ttg.blocked<{sizePerThread = (.*?), threadsPerWarp = (.*?), warps.*order = (.*?)}>"
    layouts = {name: [_numbers(part) for part in parts] for name, *parts in re.findall(blocked, code)}
    access = rf"(?:tt\.load|tt\.store|copy_global_to_local) .*?<(\d+x\d+)x!tt\.ptr<{element}>, (#\w+)>"
    runs = set()
    for shape, name in re.findall(access, code):
        elements, threads, (axis, _) = layouts[name]
        runs.add((axis, min(elements[axis] * threads[axis], _numbers(shape)[axis])))
    return runs


def widest_load(kernel: Any) -> int:
    """In bytes a thread."""
    ptx = kernel.asm["ptx"]
    loads = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    prefetches = re.findall(r"cp\.async\.c[ag]\S* .*?\], (\w+),", ptx)
    return max(
        *(int(lanes or 1) * int(bits) // 8 for lanes, bits in loads), *(int(n, 0) for n in prefetches), 0
    )


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _run(kernel: Any, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([tool, option, cubin.name], text=True)
