"""Writes a Program as "model.cuh": plain C++, which holds no name and no float of the user's."""

import math
import textwrap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupf.ir.graph import BOOLEAN, DOUBLE, PARTICLE, REAL, Node
from cupf.ir.lowering import Stage
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, SAMPLERS
from cupf.ir.program import Program

_MODEL = """\
#pragma once
#include "math/operations.cuh"
#include "{draws}"

typedef {real} real;

namespace model {{

constexpr int STATES = {states}, FEATURES = {n_features}, REAL_CONSTANTS = {real_constants};

{stages}
__device__ __forceinline__ void features(const real (&x)[STATES], real (&out)[FEATURES]) {{
{features}
}}

}}  // namespace model
"""

_STAGE = """\
struct {name} {{
  static constexpr int STEP_INPUTS = {step_inputs}, NORMALS = {normals}, UNIFORMS = {uniforms};
  static constexpr bool HAS_STEP_VALUES = {has_step_values}, WEIGHS = {weighs};

  struct alignas(16) StepValues {{
{fields}
  }};

  static __device__ __forceinline__ void prepare(const double* constants, const double* tables,
                                                 const double* step_inputs, StepValues& step) {{
{setup}
  }}

  static __device__ __forceinline__ real apply(real (&x)[STATES], const real* real_constants, const double* constants,
                                               const double* tables, const StepValues& step, const real* normals,
                                               const real* uniforms, Stream& stream) {{
{body}
  }}
}};
"""

_ARRAYS = {"state": "x", "normal": "normals", "uniform": "uniforms", "step_input": "step_inputs"}


class ModelSource(NamedTuple):
    code: str
    step_value_bytes: dict[str, int]  # the size of each stage's StepValues, or 0 if it has none


_SOURCES: weakref.WeakKeyDictionary[Program, dict[np.dtype, ModelSource]] = weakref.WeakKeyDictionary()


def model_source(program: Program, dtype: Any) -> ModelSource:
    sources, dtype = _SOURCES.setdefault(program, {}), np.dtype(dtype)
    if dtype not in sources:
        sources[dtype] = _written(program, dtype)
    return sources[dtype]


def real_type(dtype: np.dtype) -> str:
    """What `real` stands for."""
    return "float" if dtype == np.float32 else "double"


def _written(program: Program, dtype: np.dtype) -> ModelSource:
    features = [
        f"x[{at}]" if op is None else _call(OPERATIONS[op].spelling, [f"x[{at}]"]) for op, at in program.features
    ]
    code = _MODEL.format(
        draws="math/samplers.cuh" if program.has_samplers else "math/random.cuh",
        real=real_type(dtype),
        states=program.n_states,
        n_features=program.n_features,
        real_constants=program.lowered.n_real_constants,
        stages="\n".join(_stage(name, stage, dtype) for name, stage in program.stages.items()),
        features=_block([f"out[{k}] = {feature};" for k, feature in enumerate(features)], 2),
    )
    step_value_bytes = {
        name: 16 * math.ceil(sum(8 if kind == DOUBLE else dtype.itemsize for _, kind in stage.step_values) / 16)
        for name, stage in program.stages.items()
    }
    return ModelSource(code, step_value_bytes)


def _stage(name: str, stage: Stage, dtype: np.dtype) -> str:
    fields = [f"s{k}" for k in range(len(stage.step_values))]
    if stage.observes:
        fields[:2] = "observed", "shared_log_weight"
    declared = [
        f"{'double' if kind == DOUBLE else 'real'} {field};"
        for field, (_, kind) in zip(fields, stage.step_values, strict=True)
    ]

    def leaf(node: Node) -> str:
        if node.op == "literal":
            return _literal(node.detail, dtype if _type(node) == "real" else np.dtype(np.float64))
        if node.op == "step_value":
            return f"step.{fields[node.detail]}"
        if node.op == "constant":
            return (
                f"{'real_constants' if node.level == PARTICLE and node.kind != DOUBLE else 'constants'}[{node.detail}]"
            )
        return f"{_ARRAYS[node.op]}[{node.detail}]"

    stores = [f"step.{field} = v{index};" for field, (index, _) in zip(fields, stage.step_values, strict=True)]
    writes = [f"x[{position}] = v{index};" for position, index in stage.writes]
    result = "return 0;" if stage.weight is None else f"return v{stage.weight};"
    return _STAGE.format(
        name=name.title().replace("_", ""),
        step_inputs=len(stage.step_inputs),
        normals=stage.n_normals,
        uniforms=stage.n_uniforms,
        has_step_values=str(bool(stage.step_values)).lower(),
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
        return f"{valid} ? tables[{position}] : not_a_number()"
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
    return "not_a_number()" if np.isnan(rounded) else "-" * int(rounded < 0) + "infinity()"
