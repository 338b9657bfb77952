"""Writes a Program as "model.cuh": plain C++, which holds no name and no float of the user's."""

import math
import textwrap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, WIDE, Node
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, SAMPLERS
from cupf.ir.program import Program, Stage

_MODEL = """\
#pragma once
#include "math/operations.cuh"
#include "{draws}"

typedef {real} real;

namespace model {{

constexpr int STATES = {states}, FEATURES = {n_features}, CONSTANTS = {constants}, NARROW = {narrow};

{stages}
__device__ __forceinline__ void features(const real (&x)[STATES], real (&out)[FEATURES]) {{
{features}
}}

}}  // namespace model
"""

_STAGE = """\
struct {name} {{
  static constexpr int FEEDS = {feeds}, NORMALS = {normals}, UNIFORMS = {uniforms};
  static constexpr bool HAS_ROW = {has_row}, WEIGHS = {weighs};

  struct alignas(16) Row {{
{fields}
  }};

  static __device__ __forceinline__ void prepare(const double* constants, const double* tables, const double* feeds,
                                                 Row& row) {{
{setup}
  }}

  static __device__ __forceinline__ real apply(real (&x)[STATES], const real* narrow, const double* constants,
                                               const double* tables, const Row& row, const real* normals,
                                               const real* uniforms, Stream& stream) {{
{body}
  }}
}};
"""

_ARRAYS = {"state": "x", "normal": "normals", "uniform": "uniforms", "feed": "feeds"}


class ModelSource(NamedTuple):
    code: str
    row_bytes: dict[str, int]  # the size of each stage's Row, or 0 if it has none


_SOURCES: weakref.WeakKeyDictionary[Program, dict[np.dtype, ModelSource]] = weakref.WeakKeyDictionary()


def model_source(program: Program, dtype: Any) -> ModelSource:
    sources, dtype = _SOURCES.setdefault(program, {}), np.dtype(dtype)
    if dtype not in sources:
        sources[dtype] = _written(program, dtype)
    return sources[dtype]


def _written(program: Program, dtype: np.dtype) -> ModelSource:
    features = [
        f"x[{at}]" if op is None else _call(OPERATIONS[op].spelling, [f"x[{at}]"]) for op, at in program.features
    ]
    code = _MODEL.format(
        draws="math/samplers.cuh"
        if any(stage.has_samplers for stage in program.stages.values())
        else "math/random.cuh",
        real="float" if dtype == np.float32 else "double",
        states=program.n_states,
        n_features=program.n_features,
        constants=len(program.slots),
        narrow=program.n_narrow,
        stages="\n".join(_stage(name, stage, dtype) for name, stage in program.stages.items()),
        features=_block([f"out[{k}] = {feature};" for k, feature in enumerate(features)], 2),
    )
    row_bytes = {
        name: 16 * math.ceil(sum(8 if kind == WIDE else dtype.itemsize for _, kind in stage.row) / 16)
        for name, stage in program.stages.items()
    }
    return ModelSource(code, row_bytes)


def _stage(name: str, stage: Stage, dtype: np.dtype) -> str:
    fields = ["observed" if stage.observes and k == 0 else f"r{k}" for k in range(len(stage.row))]
    declared = [
        f"{'double' if kind == WIDE else 'real'} {field};" for field, (_, kind) in zip(fields, stage.row, strict=True)
    ]

    def leaf(node: Node) -> str:
        if node.op == "literal":
            return _literal(node.detail, dtype if _type(node) == "real" else np.dtype(np.float64))
        if node.op == "row":
            return f"row.{fields[node.detail]}"
        if node.op == "slot":
            return f"{'narrow' if node.level == PARTICLE and node.kind != WIDE else 'constants'}[{node.detail}]"
        return f"{_ARRAYS[node.op]}[{node.detail}]"

    stores = [f"row.{field} = v{index};" for field, (index, _) in zip(fields, stage.row, strict=True)]
    writes = [f"x[{position}] = v{index};" for position, index in stage.writes]
    result = "return 0;" if stage.weight is None else f"return v{stage.weight};"
    return _STAGE.format(
        name=name.capitalize(),
        feeds=len(stage.feeds),
        normals=stage.n_normals,
        uniforms=stage.n_uniforms,
        has_row=str(bool(stage.row)).lower(),
        weighs=str(stage.weight is not None).lower(),
        fields=_block(sorted(declared, key=lambda line: line.startswith("real")), 4),  # doubles first: no padding
        setup=_block([*_statements(stage.setup, leaf), *stores], 4),
        body=_block([*_statements(stage.body, leaf), *writes, result], 4),
    )


def _block(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), " " * depth)


def _type(node: Node) -> str:
    return "bool" if node.kind == BOOLEAN else "real" if node.level == PARTICLE and node.kind == REAL else "double"


def _statements(nodes: Sequence[Node], leaf: Callable[[Node], str]) -> list[str]:
    lines = []
    for index, node in enumerate(nodes):
        args = [f"v{arg}" for arg in node.args]
        if node.op in MATRIX_OPERATIONS:
            lines.append(f"{_type(node)} v{index}[] = {{{', '.join(args)}}};")
            lines.append(f"{MATRIX_OPERATIONS[node.op].spelling}<{math.isqrt(len(args))}>(v{index});")
        else:
            lines.append(f"const {_type(node)} v{index} = {_expression(node, args) if args else leaf(node)};")
    return lines


def _expression(node: Node, args: list[str]) -> str:
    if node.op == "element":
        return f"{args[0]}[{node.detail}]"
    if node.op == "look_up":
        start, axes = node.detail
        pairs = list(zip(args, axes, strict=True))
        valid = " && ".join(f"operations::is_index({index}, {size})" for index, (size, _) in pairs)
        position = " + ".join([str(start), *(f"(long long){index} * {stride}" for index, (_, stride) in pairs)])
        return f"{valid} ? tables[{position}] : operations::not_a_number()"
    if node.op in SAMPLERS:
        return _call(SAMPLERS[node.op].spelling, ["stream", *args])
    return _call(OPERATIONS[node.op].spelling, args)


def _call(spelling: str, args: list[str]) -> str:
    return spelling.format(*args) if "{" in spelling else f"{spelling}({', '.join(args)})"


@np.errstate(over="ignore")
def _literal(value: float, dtype: np.dtype) -> str:
    rounded = dtype.type(value)
    if np.isfinite(rounded):
        return repr(float(rounded)) + "f" * (dtype == np.float32)
    return "operations::not_a_number()" if np.isnan(rounded) else "-" * int(rounded < 0) + "operations::infinity()"
