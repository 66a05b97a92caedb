"""A cubin's tensor-core loops, counted from its disassembly.

A multiprocessor has four schedulers. Each issues one instruction a cycle and feeds one tensor core.
So a loop with more than one instruction for each cycle of its products leaves that core idle.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# A tensor core's dense 16-bit multiply-adds in a cycle, summed in float32, on data-centre and
# workstation cards. A multiply-add of another type has a cost, in those.
_RATES = {80: 256, 90: 512, 100: 1024, 103: 1024, 110: 1024}
_OTHER_RATE = 128
_COSTS = {"TF32": 2, "E2M1": 0.25, "E4M3": 0.5}
_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.M)
_BRANCH = re.compile(r"\bBRA\b.*`\((\.L_\w+)\)")


class Loop(NamedTuple):
    instructions: int  # that a warp issues in one pass
    cycles: float  # for which that pass occupies the warp's tensor core
    is_serial: bool = False  # it waits for each of Hopper's products before it starts the next
    useful: float = 1.0  # the share of those cycles that is neither repeated nor padding

    @property
    def per_cycle(self) -> float:
        return self.instructions / (self.cycles * self.useful)


def rate_of(sm: int) -> int:
    return _RATES.get(sm, _OTHER_RATE)


def disassemble(image: bytes) -> str:
    import triton

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(image)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loops(listing: str, sm: int, warps: int) -> list[Loop]:
    """The innermost loops that hold a product. A kernel without one is counted whole."""
    code: list[str] = []
    labels = {}
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    work = [_multiply_adds(code, at, warps) for at in range(len(code))]
    jumps = {at: labels[m[1]] for at, text in enumerate(code) if (m := _BRANCH.search(text))}
    # A division jumps over the call of its slow path, which only extreme operands take.
    skipped = {
        at
        for source, target in jumps.items()
        if target - source < 10 and any("CALL" in text for text in code[source:target])
        for at in range(source + 1, target)
    }
    # Code after the exit retries a barrier and jumps back, which is no loop.
    end = max(at for at, text in enumerate(code) if text.endswith("EXIT")) + 1
    spans = [
        range(target, source + 1) for source, target in jumps.items() if target <= source < end
    ]
    spans = [span for span in spans if any(work[at] for at in span)]
    innermost = [a for a in spans if not any(b != a and b[0] in a and b[-1] in a for b in spans)]
    return [
        Loop(
            len(set(span) - skipped),
            sum(work[at] for at in span) / rate_of(sm),
            _is_serial([code[at] for at in span]),
        )
        for span in innermost or ([range(end)] if any(work) else [])
    ]


def _is_serial(code: list[str]) -> bool:
    """`gsb0` marks the last product of a group, which is then waited for."""
    products = [text for text in code if "GMMA" in text]
    return len(products) > 2 and all(text.endswith("gsb0") for text in products)


def _multiply_adds(code: list[str], at: int, warps: int) -> float:
    """One warp's share of an instruction's, as the 16-bit ones that would take as long."""
    text = code[at]
    if shape := re.search(r"\b[HQ]GMMA\.64x(\d+)x\d+", text):  # four warps share it
        # In every type, an instruction's depth is what takes as long as 16 does in 16 bits.
        return 0 if "gdesc[URZ]" in text else 16 * int(shape[1]) * 16
    if shape := re.search(r"\b[HQO]MMA(?:\.SF)?\.168(\d+)(\S*)", text):
        cost = next((cost for name, cost in _COSTS.items() if name in shape[2]), 1)
        return 16 * 8 * int(shape[1]) * cost
    if register := re.search(r"\bUTC[HQO]MMA\b.*idesc\[(UR\d+)\]", text):  # one for all the warps
        descriptor = _constant(code, at, register[1])
        return (descriptor >> 24 & 31) * 16 * (descriptor >> 17 & 63) * 8 * 16 / warps
    return 0


def _constant(code: list[str], at: int, register: str) -> int:
    """What was last moved into a uniform register."""
    for earlier in range(at - 1, -1, -1):
        if move := re.search(rf"\bUMOV {register}, (\w+)$", code[earlier]):
            is_copy = move[1].startswith("UR")
            return _constant(code, earlier, move[1]) if is_copy else int(move[1], 16)
    raise ValueError(f"no constant is moved into {register} before `{code[at]}`")
