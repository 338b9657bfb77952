"""Writes random NumPy code with views, updates in place, traced indices and keywords, one line at a time."""

import random
import warnings

import numpy as np

START = """
M = np.stack([x[:3], x[3:]])
C = np.stack([M, 2 - M], axis=-1)
k = (2 * x).astype(int)
b = x > 0
i, j = (x[0] > 0).astype(int), np.argmax(x[3:])
T = self.table.copy()
"""
TABLE = np.array([[1.5, -2, 0], [0.25, 1, 3]])

# A capital in braces stands for any of its list, and {a} for any array that exists so far.
WORDS = {
    "N": ["2", "-1", "0.5", "-2.75", "True", "np.int64(3)", "np.float32(1.5)", "x[1]", "k[2]", "i", "{a}.sum()"],
    "V": ["{N}", "{N}", "{a}", "{a}[{K}]"],
    "K": [
        "0", "-1", "i", "i", "j", "1:", "::-1", "::2", "...", "None", ":, 0", ":, j", "i, j", "i, 1:", "..., i", "0, j",
        "[1, 0]", "[0, 0]", "np.stack([i, 1])", "np.stack([i, i]), j", "i, [0, 1]", "i, None",
        "[True, False], j", "i, ...",
    ],
    "D": ["int", "float", "bool", "np.int8", "np.uint8", "np.int32", "np.float64", "None"],
    "X": ["0", "-1", "1", "None", "(0, 1)", "()"],
    "O": ["'C'", "'F'", "'K'", "'A'"],
    "B": ["True", "False"],
    "U": ["add", "subtract", "multiply", "maximum", "minimum", "fmax", "less", "logical_or", "heaviside"],
    "F": ["negative", "abs", "square", "floor", "sign", "positive", "rint", "isnan", "logical_not", "fabs", "trunc"],
    "R": ["sum", "prod", "max", "min", "mean", "any", "all", "cumsum", "cumprod", "argmax", "argmin", "var", "trace"],
    "P": [
        "", "", "axis={X}", "axis={X}, keepdims={B}", "dtype={D}", "axis={X}, dtype={D}", "initial={N}",
        "initial={N}, dtype={D}", "where={a} > 0", "axis={X}, out={a}", "ddof=1", "axis={X}, initial={N}",
    ],
    "Q": [
        "", "", "out={a}", "out={a}[{K}]", "dtype={D}", "dtype={D}, casting='unsafe'", "out={a}, casting='unsafe'",
        "order={O}", "where=True", "out={a}, where={a} > 0", "subok=False", "signature=(float, float, float)",
    ],
    "M": ["'raise'", "'wrap'", "'clip'"],
    "E": ["+=", "-=", "*=", "+=", "//=", "%="],
}  # fmt: skip
EXPRESSIONS = [
    *["{a}[{K}]"] * 8, "{a}", "{a}.T", "{a}.ravel()", "{a}.ravel({O})", "{a}.flatten({O})", "{a}.reshape(-1)",
    "{a}.reshape(2, -1, order={O})", "np.ravel({a}, order={O})", "{a}.copy()", "{a}.copy({O})", "np.copy({a})",
    "np.flip({a})", "np.swapaxes({a}, 0, -1)", "np.squeeze({a})", "np.atleast_2d({a})", "np.split({a}, 2)[1]",
    "list({a})[0]", "np.roll({a}, 1, axis={X})", "np.repeat({a}, 2, axis={X})[:3]", "np.tile({a}, 1)", "np.diag({a})",
    "{a}.astype({D})", "{a}.astype({D}, copy={B})", "{a}.astype({D}, order={O})", "np.zeros_like({a}, dtype={D})",
    "np.full_like({a}, {N})", "np.ones_like({a}, {D}, shape=3)", "np.where({a} > 0, {V}, {N})",
    "{a} * {V}", "{a} + {V}",
    "np.{U}({a}, {V}, {Q})", "np.{U}({V}, {a}, {Q})", "np.{F}({a}, {Q})", "np.{R}({a}, {P})", "{a}.{R}({P})",
    "np.{R}({a}, {P})", "{a}.{R}({P})", "np.{U}.reduce({a}, {P})", "np.{U}.accumulate({a}, {P})",
    "np.{U}.outer(x[:2], k[:3], {Q})", "np.take({a}, [-1, 3], axis={X}, mode={M})", "{a}.take([j, 1], mode={M})",
    "np.take({a}, j + 2, axis={X}, mode={M})", "np.clip({a}, -1, {N}, {Q})", "{a}.clip(min={N})", "np.round({a}, 1)",
    "np.concatenate([{a}, {a}], axis={X})[:3]", "np.stack([{N}, {N}, x[0]])", "np.stack([k[0], {N}])", "np.diff({a})",
    "np.append({a}, {N})[-3:]", "np.stack([{a}, {a}], out={a})", "np.dot({a}, {a})", "{a} @ {a}", "np.nan_to_num({a})",
    "np.divmod({a}, 2, out=(1 * M, {a}))[0]", "np.choose(i, [{V}, {V}])", "np.count_nonzero({a}, axis={X})",
    "np.select([{a} > 1], [{V}], {N})", "{a} ** 2", "np.outer({a}, k[:2])[:2]", "np.broadcast_to({a}, (2, 3))",
    "np.delete({a}, 0, axis={X})", "np.kron(k[:2], {a})[..., :3]", "np.polyval(k[:2], {a})",
    "np.diff({a}, prepend={N})",
    "np.searchsorted([-1, 0, 1], {a}, side='right')", "{a}.real", "{a}.conj()", "+{a}", "np.asanyarray({a}, order={O})",
]  # fmt: skip
UPDATES = [
    *["{a}[{K}] = {V}", "{a}[{K}] {E} {V}", "{a}[{K}][{K}] = {V}", "{a}[{K}][{K}] {E} {N}", "{a} {E} {V}"] * 8,
    "{a}.fill({N})", "{a}[{K}].fill({N})", "{a}.put(1, {N})", "{a}.flat[1] = {N}", "np.asarray({a})[0] = {N}",
    "np.add.at({a}, [0, 0], {N})", "M[M > 0] = {N}", "k[b] = {N}", "M[0], M[i] = M[i], M[0]",
]  # fmt: skip


def run(lines, model, x):
    """Every variable that the lines leave, in one vector."""
    variables = {"self": model, "x": x}
    exec(START + "\n".join(lines), {"np": np}, variables)
    return np.concatenate([np.ravel(value) * 1.0 for name, value in variables.items() if name != "self"])


def random_lines(seed, model, starts, count=6):
    """Lines that plain NumPy runs without complaint from each start, and whose results are exact."""
    any_of, lines, arrays = random.Random(seed).choice, [], ["x", "M", "M", "C", "k", "b", "T"]

    class Filled(dict):
        def __missing__(self, word):
            return any_of(arrays + arrays[7:] * 2 if word == "a" else WORDS[word]).format_map(self)

    while len(lines) < count:
        name = f"v{len(lines)}"
        line = any_of([f"{name} = {any_of(EXPRESSIONS)}"] * 3 + [any_of(UPDATES)] * 2).format_map(Filled())
        try:
            with warnings.catch_warnings(action="error"):
                results = np.array([run([*lines, line], model, start.copy()) for start in starts])
        except Exception:
            continue
        if np.all(results * 2**12 % 1 == 0) and np.abs(results).max() < 100:
            lines.append(line)
            arrays += [name] * line.startswith(f"{name} = ")
    return lines
