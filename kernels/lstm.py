"""Eq. 3 and its gradient on tiles of fp32 gates: the arithmetic of every cell kernel.

FAST is for 16-bit tensors on a GPU. It uses the hardware tanh, whose error of at most 2^-11 is within their rounding
error, and halves the special-function operations that bound the factored cell's throughput.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def _compute_decay(x: tl.tensor, RATE: tl.constexpr) -> tuple:
    """Return e = exp(-RATE * |x|) and 1 / (1 + e). It flushes subnormals, which dominate Triton's exp and division."""
    exponent = tl.abs(x) * (-RATE * 1.4426950408889634)
    if _INTERPRETED:
        decay = tl.exp2(exponent)
        reciprocal = 1 / (1 + decay)
    else:
        decay = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [exponent], tl.float32, True, 1)
        reciprocal = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [1 + decay], tl.float32, True, 1)
    return decay, reciprocal


@triton.jit
def compute_tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The exponential form cancels near 0. There a least-squares polynomial is within 1e-8.
        is_small = tl.abs(x) < 0.625
        square = tl.where(is_small, x, 0.0) * x
        series = 0.0206371686 - 0.00570323598 * square
        series = -0.333332812 + square * (0.133314294 + square * (-0.0537389536 + square * series))
        decay, reciprocal = _compute_decay(x, 2)
        magnitude = 1 - 2 * decay * reciprocal
        y = tl.where(is_small, x + x * square * series, tl.where(x < 0, -magnitude, magnitude))
    return y


@triton.jit
def compute_sigmoid(x: tl.tensor, bias: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Compute sigmoid(x + bias). With FAST the addition is free, as part of the FMA that halves x."""
    if FAST:
        y = 0.5 * compute_tanh(0.5 * x + 0.5 * bias, FAST) + 0.5
    else:
        x += bias
        decay, reciprocal = _compute_decay(x, 1)
        y = tl.where(x < 0, decay, 1.0) * reciprocal
    return y


@triton.jit
def split_gates(gates: tl.tensor) -> tuple:
    """Split [rows, 4 * columns] into i, f, g and o. One thread holds all four gates of an element, so no data moves."""
    rows: tl.constexpr = gates.shape[0]
    columns: tl.constexpr = gates.shape[1] // 4
    even, odd = tl.split(tl.permute(tl.reshape(gates, (rows, 2, 2, columns)), (0, 3, 1, 2)))
    i, g = tl.split(even)
    f, o = tl.split(odd)
    return i, f, g, o


@triton.jit
def compute_gate_columns(first_unit: tl.tensor, H: tl.constexpr, BLOCK_H: tl.constexpr) -> tuple:
    """Return the columns of BLOCK_H hidden units from `first_unit` in a row of all four gates, and their mask."""
    index = tl.arange(0, 4 * BLOCK_H)
    unit = first_unit + index % BLOCK_H
    return index // BLOCK_H * H + unit, unit < H


@triton.jit
def load_tile(pointer: tl.tensor, base: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile as fp32, or zeros if `pointer` is None. Only the scalar `base` is int64, which saves registers."""
    if pointer is None:
        x = tl.zeros(index.shape, tl.float32)
    else:
        x = tl.load(pointer + base + index, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def store_tile(pointer: tl.tensor, base: tl.tensor, index: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store a tile, unless `pointer` is None."""
    if pointer is not None:
        tl.store(pointer + base + index, x, mask)


@triton.jit
def load_gates(pointer: tl.tensor, index: tl.tensor, mask: tl.tensor, H: tl.constexpr) -> tuple:
    """Load the tiles of i, f, g and o from the gates or from their bias. `index` is that of i."""
    i, f = load_tile(pointer, 0, index, mask), load_tile(pointer, H, index, mask)
    return i, f, load_tile(pointer, 2 * H, index, mask), load_tile(pointer, 3 * H, index, mask)


@triton.jit
def _activate_gates(gates: tl.tuple, biases: tl.tuple, c: tl.tensor, FIRST: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """Return i, f, g, o and the next c. In the FIRST step c is zero, and the forget gate is not computed."""
    i, g = compute_sigmoid(gates[0], biases[0], FAST), compute_tanh(gates[2] + biases[2], FAST)
    f = tl.zeros_like(i) if FIRST else compute_sigmoid(gates[1], biases[1], FAST)
    return i, f, g, compute_sigmoid(gates[3], biases[3], FAST), i * g if FIRST else i * g + f * c


@triton.jit
def compute_cell(gates: tl.tuple, biases: tl.tuple, c: tl.tensor, FIRST: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """Return the next h and c."""
    _, _, _, o, c_next = _activate_gates(gates, biases, c, FIRST, FAST)
    return o * compute_tanh(c_next, FAST), c_next


@triton.jit
def compute_cell_backward(
    gates: tl.tuple,
    biases: tl.tuple,
    c: tl.tensor,
    d_h: tl.tensor,
    d_c_next: tl.tensor,
    FIRST: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple:
    """Return the gradients of the four pre-activation gates and of c. Each x * (1 - y) is written as one FMA."""
    i, f, g, o, c_next = _activate_gates(gates, biases, c, FIRST, FAST)
    tanh_c, d_tanh_c = compute_tanh(c_next, FAST), d_h * o
    output_term = d_tanh_c * tanh_c
    d_cell = d_c_next + (d_tanh_c - output_term * tanh_c)
    d_c, d_candidate = d_cell * f, d_cell * i
    input_term, forget_term = d_candidate * g, d_c * c
    d_f = f if FIRST else forget_term - forget_term * f
    return input_term - input_term * i, d_f, d_candidate - input_term * g, output_term - output_term * o, d_c


@triton.jit
def decode_program_id(H: tl.constexpr, BLOCK_H: tl.constexpr) -> tuple:
    """Return this program's int64 node index and first hidden unit, in a grid of nodes x tiles of H."""
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    return (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BLOCK_H
