"""Find writes to registers that a running multiply of Hopper's may still read, in SASS."""

import re

from ckprof.instances.runtime.releases import disassembled

MULTIPLY = re.compile(r"\wGMMA\S* R\d+, (?:R(\d+))?")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
WRITE = re.compile(r"(?:@\S+ )?(\S+) (?:!?P\w, )?R(\d+)")
WIDTHS = {r"\.128|^LDSM.*\.4$": 4, r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$": 2}


def loops(binary):
    text = disassembled(binary.asm["cubin"]).decode()
    lines = re.findall(r"^(\.L_\w+):|/\*\w{4,}\*/\s+(.*?) ;", text, re.MULTILINE)
    starts = {}
    for number, (label, instruction) in enumerate(lines):
        starts[label] = number
        if (jump := re.search(r"BRA.*\((\.L_\w+)\)", instruction)) and jump[1] in starts:
            yield [instruction for _, instruction in lines[starts[jump[1]] : number]]


def overwrites(binary):
    """Each loop is followed twice round, with the operands of each group that is still running."""
    if not re.search(r"wgmma\.mma_async\S* \{[^}]*\}, ?\{", binary.asm["ptx"]):
        return []
    found = []
    for body in loops(binary):
        running, gathered = [], set()
        for instruction in 2 * body:
            if multiply := MULTIPLY.match(instruction):
                gathered |= {int(multiply[1]) + n for n in range(4)} if multiply[1] else set()
                if "gsb0" in instruction:
                    running, gathered = [*running, gathered], set()
            elif wait := WAIT.match(instruction):
                running = running[max(len(running) - int(wait[1], 0), 0) :]
            elif write := WRITE.match(instruction):
                width = next((n for form, n in WIDTHS.items() if re.search(form, write[1])), 1)
                if {int(write[2]) + n for n in range(width)} & gathered.union(*running):
                    found.append(instruction)
    return found
