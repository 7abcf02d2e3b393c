"""Compiles a kernel for an NVIDIA GPU, through Pallas and Mosaic GPU.

Pallas gives a thread no index of its own. So it only launches the kernel, whose whole body is one
`inline_mgpu` block of scalar MLIR.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, nvvm, scf, vector

from qjax.backends.gpu.simt import arithmetic
from qjax.backends.gpu.simt.geometry import WARP
from qjax.backends.gpu.simt.interpreter import Address, Interpreter, Kernel
from qjax.backends.gpu.simt.memory import WORD_BYTES, Buffer

FIRST_BARRIER = 2  # Mosaic uses barriers 0 and 1
# `language.fold_range` decides what to unroll, which keeps compiling fast.
NO_UNROLLING = "#llvm.loop_annotation<unroll = <disable = true>>"


class _Emitter:
    def __init__(self, kernel: Kernel, memrefs: dict[Buffer, ir.Value]) -> None:
        self.geometry = geometry = kernel.geometry
        self.interpreter = Interpreter(self, kernel.placements)
        self.i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        thread = arith.index_cast(self.i32, gpu.thread_id(gpu.Dimension.x))
        locate_thread = jax.make_jaxpr(geometry.locate_thread)(np.int32(0))
        self.run, self.lane, self.is_used = self.interpreter.run(locate_thread, thread)
        self.member_mask = self.make_constant(
            np.uint32(2 ** min(geometry.used_team_size, WARP) - 1)
        )
        block = arith.index_cast(i64, gpu.block_id(gpu.Dimension.x))
        first_run = arith.muli(block, mgpu.c(geometry.runs_per_block, i64))
        run = arith.addi(first_run, arith.extui(i64, self.run))

        def locate_row(buffer: Buffer) -> ir.Value:
            pointer = mgpu.utils.memref_ptr(memrefs[buffer])
            if buffer is Buffer.COMMON:
                return pointer
            row, stride = run, kernel.memory.word_counts[buffer]
            if buffer is Buffer.SHARED:
                row, stride = self.run, kernel.memory.get_shared_stride(geometry)
            return self._add_offset(pointer, arith.muli(row, mgpu.c(stride, row.type)))

        self.rows = {buffer: locate_row(buffer) for buffer in memrefs}

    def emit_phases(self, phases: list[Any]) -> None:
        with mgpu.when(self.is_used):
            for phase in phases:
                self.interpreter.run(phase)

    def make_constant(self, value: np.ndarray | np.generic) -> ir.Value:
        return arithmetic.make_constant(value)

    def apply(
        self,
        primitive: core.Primitive,
        operands: list[ir.Value],
        dtypes: Sequence[np.dtype],
        **params: Any,
    ) -> ir.Value:
        return arithmetic.emit_primitive(primitive.name, operands, dtypes, **params)

    def round_once(self, value: ir.Value) -> ir.Value:
        return arithmetic.prevent_fma(value)

    def loop(
        self,
        condition: Callable[[list[ir.Value]], ir.Value],
        body: Callable[[list[ir.Value]], list[ir.Value]],
        initial: list[ir.Value],
    ) -> list[ir.Value]:
        # Not an `scf.while`, which loses its annotation when it is simplified.
        types = [value.type for value in initial]
        loop = scf.ExecuteRegionOp(types)
        entry, header = loop.region.blocks.append(), loop.region.blocks.append(*types)
        iteration, end = loop.region.blocks.append(), loop.region.blocks.append()
        carry = list(header.arguments)
        with ir.InsertionPoint(entry):
            llvm.br(initial, header)
        with ir.InsertionPoint(header):
            llvm.cond_br(condition(carry), [], [], iteration, end)
        with ir.InsertionPoint(iteration):
            llvm.br(body(carry), header, loop_annotation=ir.Attribute.parse(NO_UNROLLING))
        with ir.InsertionPoint(end):
            scf.yield_(carry)
        return list(loop.results)

    def branch(
        self,
        condition: ir.Value,
        branches: Sequence[Callable[[], list[ir.Value]]],
        dtypes: list[np.dtype],
    ) -> list[ir.Value]:
        is_true = arith.cmpi(arith.CmpIPredicate.ne, condition, mgpu.c(0, self.i32))
        branch = scf.IfOp(is_true, list(map(arithmetic.get_type, dtypes)), has_else=True)  # type: ignore[call-arg]
        for block, emit_branch in zip(
            (branch.else_block, branch.then_block), branches, strict=True
        ):
            with ir.InsertionPoint(block):
                scf.yield_(emit_branch())
        return list(branch.results)

    def _add_offset(self, pointer: ir.Value, words: ir.Value | int) -> ir.Value:
        return mgpu.utils.getelementptr(pointer, [words], self.i32)

    def _get_pointer(self, address: Address[ir.Value]) -> ir.Value:
        pointer = self.rows[address.placement.buffer]
        if address.dynamic is not None:
            pointer = self._add_offset(pointer, address.dynamic)
        return self._add_offset(pointer, address.static)

    def load(self, address: Address[ir.Value]) -> list[ir.Value]:
        width, word_type = (
            address.access.width,
            arithmetic.get_type(address.access.table.word_dtype),
        )
        words = llvm.load(
            ir.VectorType.get((width,), word_type),
            self._get_pointer(address),
            alignment=WORD_BYTES * width,
            invariant=address.placement.buffer not in (Buffer.SHARED, Buffer.STATE),
        )
        return [vector.extract(words, [], [offset]) for offset in range(width)]

    def store(self, address: Address[ir.Value], value: ir.Value) -> None:
        llvm.store(value, self._get_pointer(address), alignment=WORD_BYTES)

    def atomic_add(self, address: Address[ir.Value], value: ir.Value) -> None:
        pointer, ordering = self._get_pointer(address), llvm.AtomicOrdering.monotonic
        llvm.atomicrmw(llvm.AtomicBinOp.add, pointer, value, ordering, syncscope="block")

    def get_lane(self) -> ir.Value:
        return self.lane

    def barrier(self) -> None:
        if (team_size := self.geometry.team_size) == WARP:
            nvvm.bar_warp_sync(self.member_mask)
        else:
            barrier_id = arith.addi(self.run, mgpu.c(FIRST_BARRIER, self.i32))
            nvvm.barrier(barrier_id=barrier_id, number_of_threads=mgpu.c(team_size, self.i32))

    def vote_any(self, condition: ir.Value) -> ir.Value:
        if self.geometry.runs_per_team == 1:
            return condition
        return nvvm.vote_sync(self.member_mask, condition, nvvm.VoteSyncKind.any)


def execute_on_gpu(kernel: Kernel, inputs: dict[Buffer, Array]) -> Array:
    geometry, memory = kernel.geometry, kernel.memory
    shared_size = geometry.runs_per_block * memory.get_shared_stride(geometry)
    buffers = [*inputs, Buffer.STATE, *[Buffer.SHARED] * bool(shared_size)]
    # JAX 0.12 requires that an input is declared read-only, and JAX 0.11 cannot declare it.
    read_only = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
    ref_types = [read_only if buffer in inputs else plgpu.RefType() for buffer in buffers]

    @plgpu.inline_mgpu(arg_types=ref_types)
    def emit_body(_: object, *memrefs: ir.Value) -> None:
        _Emitter(kernel, dict(zip(buffers, memrefs, strict=True))).emit_phases(kernel.phases)

    def call_body(*refs: jax.Ref) -> None:
        emit_body(*refs)

    return plgpu.kernel(
        call_body,
        out_type=jax.ShapeDtypeStruct(inputs[Buffer.INITIAL].shape, np.int32),
        scratch_types=[plgpu.SMEM((shared_size,), np.int32)] if shared_size else [],
        grid=(kernel.run_count // geometry.runs_per_block,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*inputs.values())
