"""Executes the cooperative kernel's PTX in NumPy, to test all that the emulator replaces.

It knows only the instructions that the kernel compiles to, with the meanings of the PTX ISA. A
register is 64 bits for each thread of a block. The threads at the earliest instruction run next.
"""

import operator
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

THREAD_COUNT, WARP = 128, 32
THREADS = np.arange(THREAD_COUNT)
DTYPES = {"pred": np.bool, "f32": np.float32} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for letter, kind in ("si", "uu", "bu")
    for bits in (16, 32, 64)
}
OPERATIONS = {
    "mov": lambda x: x,
    "cvta": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda x, y, z: x * y + z,
    "fma": lambda x, y, z: np.float64(x) * y + z,
    "div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": abs,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "rcp": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "bfe": lambda x, first, length: (x >> first) & ((1 << length) - 1),
}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda x, y: (x < y) | (x > y),
    "nan": lambda x, y: (x != x) | (y != y),
    "num": lambda x, y: (x == x) & (y == y),
}
IGNORED = ("fence", "elect", "shfl")  # Mosaic's preamble, whose results the kernel does not read


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


def parse_kernel(text):
    """Return the instructions, and the index of each label."""
    instructions, labels = [], {}
    for line in text[text.index("{", text.index(".entry")) :].splitlines():
        if label := re.match(r"(\$\w+):", line):
            labels[label[1]] = len(instructions)
        elif match := re.match(r"\s+(?:@(\S+) )?([a-z][\w.:]*)\s*(.*);", line):
            name, *modifiers = match[2].split(".")
            operands = re.findall(r"[^\s,{}]+", match[3])
            instructions.append(Instruction(match[1], name, modifiers, operands))
    return instructions, labels


def _round_directed(exact, mode):
    nearest = np.float32(exact)
    target = 0 if mode == "rz" else -np.inf
    is_beyond = abs(nearest) > abs(exact) if mode == "rz" else nearest > exact
    return np.where(is_beyond, np.nextafter(nearest, np.float32(target)), nearest)


class Block:
    def __init__(self, index, memories, pointers):
        self.memories, self.pointers = memories, pointers
        self.registers = defaultdict(lambda: np.zeros(THREAD_COUNT, np.uint64))
        self.registers["%tid.x"][:], self.registers["%ctaid.x"][:] = THREADS, index

    def read(self, operand, dtype):
        if operand.startswith("!"):
            return ~self.read(operand[1:], dtype)
        if operand.startswith("%"):
            bits = self.registers[operand]
        else:  # the only symbol is shared memory, at address 0
            number = (
                0
                if "shmem" in operand
                else int(
                    operand.replace("0f", "0x", 1)
                    if operand.startswith("0f")
                    else operand.rstrip("U"),
                    0,
                )
            )
            bits = np.full(THREAD_COUNT, number % 2**64, np.uint64)
        return bits.astype(np.uint32).view(dtype) if dtype is np.float32 else bits.astype(dtype)

    def write(self, register, values, dtype, mask):
        values = np.asarray(values).astype(dtype)
        bits = values.view(f"u{values.itemsize}")
        np.copyto(self.registers[register], bits, where=mask)

    def run(self, instructions, labels):
        counters, is_waiting = np.zeros(THREAD_COUNT, int), np.zeros(THREAD_COUNT, bool)
        end = len(instructions)
        while (counters < end).any():
            counter = np.where(is_waiting, end, counters).min()
            if counter == end:
                raise RuntimeError("the threads of a block wait for each other for ever")
            mask = (counters == counter) & ~is_waiting
            counters[mask] += 1
            guard, name, modifiers, operands = instruction = instructions[counter]
            if guard:
                mask &= self.read(guard, np.bool)
            if name in ("bra", "ret"):
                counters[mask] = labels[operands[0]] if name == "bra" else end
            elif name in ("bar", "barrier", "vote"):
                is_waiting |= mask
                is_waiting &= ~self.synchronize(instruction, is_waiting & (counters == counter + 1))
            elif name in ("ld", "st", "atom", "red"):
                self.access_memory(instruction, mask)
            elif name not in IGNORED:
                self.write(operands[0], *self.compute(name, modifiers, operands[1:]), mask)

    def synchronize(self, instruction, has_arrived):
        """Return the threads that may leave a barrier or a vote."""
        _, name, modifiers, operands = instruction
        if name == "vote" or "warp" in modifiers:
            teams, size = THREADS // WARP, np.bitwise_count(self.read(operands[-1], np.uint32))
        else:
            teams = self.read(operands[0], np.int32)
            size = self.read(operands[1], np.int32) if operands[1:] else THREAD_COUNT
        is_teammate = (teams[:, None] == teams) & has_arrived
        may_leave = has_arrived & (is_teammate.sum(1) == size)
        if name == "vote":
            votes = (is_teammate & self.read(operands[1], np.bool)).any(1)
            self.write(operands[0], votes, np.bool, may_leave)
        return may_leave

    def access_memory(self, instruction, mask):
        _, name, modifiers, operands = instruction
        (address,) = (x[1:-1] for x in operands if x.startswith("["))
        registers = [x for x in operands if not x.startswith("[")]
        if modifiers[0].startswith("param"):
            pointer = self.pointers[int(address.rsplit("_", 1)[1])]
            return self.write(registers[0], pointer, np.uint64, mask)
        memory = self.memories["shared" if "shared" in modifiers else "global"]
        first_bytes = sum(self.read(term, np.int64) for term in address.split("+"))[mask]
        width = len(registers) if name in ("ld", "st") else 1
        if (
            not modifiers[-1].endswith("32")
            or (first_bytes % (4 * width)).any()
            or (first_bytes < 0).any()
        ):
            raise RuntimeError(f"{instruction} is not an aligned access to words")
        for offset, register in enumerate(registers[-width:]):
            words = first_bytes // 4 + offset
            if name == "ld":
                self.registers[register][mask] = memory[words]
            elif name == "st":
                memory[words] = self.read(register, np.uint32)[mask]
            else:
                np.add.at(memory, words, self.read(register, np.uint32)[mask])
        return None

    def compute(self, name, modifiers, operands):
        """Return the result, and its type."""
        dtype = DTYPES[modifiers[-1]]
        x, *others = values = [self.read(operand, dtype) for operand in operands]
        if name == "selp":
            return np.where(self.read(operands[2], np.bool), x, others[0]), dtype
        if name == "setp":
            test, *combiners, _ = (m for m in modifiers if m != "ftz")
            result = COMPARISONS[test.removesuffix("u")](x, others[0])
            result |= test.endswith("u") and COMPARISONS["nan"](x, others[0])
            if combiners:
                result = OPERATIONS[combiners[0]](result, self.read(operands[2], np.bool))
            return result, np.bool
        if name == "cvt":
            return self.convert(x, modifiers), DTYPES[modifiers[-2]]
        if name in ("min", "max"):
            return getattr(np, f"{name}imum" if "NaN" in modifiers else f"f{name}")(*values), dtype
        if "wide" in modifiers or "hi" in modifiers:
            wide = np.dtype(f"{x.dtype.kind}{2 * x.itemsize}").type
            product = x.astype(wide) * others[0]
            if "hi" in modifiers:
                return product >> 8 * x.itemsize, dtype
            return product + (self.read(operands[2], wide) if name == "mad" else 0), wide
        if modifiers[0] in ("rz", "rm"):
            return _round_directed(OPERATIONS[name](*map(np.float64, values)), modifiers[0]), dtype
        return OPERATIONS[name](*values), dtype

    @staticmethod
    def convert(x, modifiers):
        dtype = DTYPES[modifiers[-2]]
        if "sat" in modifiers:
            return np.nan_to_num(x).clip(0, 1)
        if modifiers[0] not in ROUNDINGS:
            return x
        rounded = ROUNDINGS[modifiers[0]](np.float64(x))
        if dtype is np.float32:
            return rounded
        return np.nan_to_num(rounded).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def run_kernel(text, inputs, output_shape, block_count, shared_bytes):
    """Launch with a pointer to each int32 input and one to the output, and return that."""
    buffers = [*inputs, np.full(output_shape, -1, np.int32)]
    memory = np.concatenate([buffer.ravel() for buffer in buffers]).view(np.uint32)
    pointers = 4 * np.cumsum([0, *(buffer.size for buffer in inputs)])
    program = parse_kernel(text)
    with np.errstate(all="ignore"):
        for index in range(block_count):
            shared = np.full(shared_bytes // 4, 2**32 - 1, np.uint32)
            Block(index, {"global": memory, "shared": shared}, pointers).run(*program)
    return memory[pointers[-1] // 4 :].view(np.int32).reshape(output_shape)
