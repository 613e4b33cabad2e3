"""The result of `summary`."""

from __future__ import annotations

from typing import Any

from torch import nn

from elbowroom._native import size_text
from elbowroom._results import Record, Result, shown
from elbowroom._summary.scaling import FEW, MORE
from elbowroom._summary.step import LOSS, StepMemory

_MOST_SHAPES_SHOWN = 3
_REMARKS = {
    "simulated": [],
    "extrapolated": [f"The model needs real values, so this is scaled up from runs of {FEW} and {MORE} samples."],
    "measured": ["The model needs real values, so it ran on the whole batch."],
}


class Layer(Record):
    name: str
    type: str
    calls: int
    output_shape: list[int] | None
    output_shapes: list[list[int]]
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    saved_bytes: int


class Summary(Result):
    method: str
    peak_bytes: int
    step_bytes: int
    parameters: int
    trainable_parameters: int
    weight_bytes: int
    optimizer_bytes: int
    input_bytes: int
    gradient_bytes: int
    saved_bytes: int
    loss_bytes: int

    @property
    def layers(self) -> list[Layer]:
        return [Layer(fields) for fields in self._fields["layers"]]


def make_summary(model: nn.Module, traced: StepMemory, method: str, state_bytes: int, update_bytes: int) -> Summary:
    layers = _layers(model, traced)
    step_bytes = max([traced.left_bytes + update_bytes, *traced.peaks.values()])
    fields: dict[str, Any] = {
        "method": method,
        "peak_bytes": traced.weight_bytes + state_bytes + traced.input_bytes + step_bytes,
        "step_bytes": step_bytes,
        "weight_bytes": traced.weight_bytes,
        "optimizer_bytes": state_bytes,
        "input_bytes": traced.input_bytes,
        "gradient_bytes": traced.gradient_bytes,
        "loss_bytes": traced.saved.get(LOSS, 0),
        **{key: sum(layer[key] for layer in layers) for key in ("saved_bytes", "parameters", "trainable_parameters")},
        "layers": layers,
    }
    size = {key.removesuffix("_bytes"): size_text(value) for key, value in fields.items() if key.endswith("_bytes")}
    return Summary(
        shown(
            fields,
            [["Layer", "Type", "Calls", "Output", "Parameters", "Frozen", "Kept for backward"], *map(_row, layers)],
            f"{fields['parameters']:,} parameters, {fields['trainable_parameters']:,} trainable. "
            f"Kept for backward: {size['saved']}, and {size['loss']} by the loss. Gradients: {size['gradient']}.",
            f"Predicted peak of a training step: {size['peak']} (weights {size['weight']}, optimizer "
            f"{size['optimizer']}, inputs {size['input']}, the step itself {size['step']}).",
            *_REMARKS[method],
        )
    )


def _layers(model: nn.Module, traced: StepMemory) -> list[dict[str, Any]]:
    """In the order of first calls. A module with children is listed only if it has parameters or memory of its own."""
    modules = dict(model.named_modules())
    layers, counted = [], set[int]()
    for name in traced.calls | modules:
        module, calls, saved = modules[name], traced.calls.get(name, 0), traced.saved.get(name, 0)
        own = [parameter for parameter in module.parameters(recurse=False) if id(parameter) not in counted]
        counted.update(map(id, own))
        if own or saved or (calls and next(module.children(), None) is None):
            shapes = traced.shapes.get(name, [])
            layers.append(
                {
                    "name": name,
                    "type": type(module).__name__,
                    "calls": calls,
                    "output_shape": shapes[0] if shapes else None,
                    "output_shapes": shapes,
                    "parameters": sum(parameter.numel() for parameter in own),
                    "trainable_parameters": sum(parameter.numel() for parameter in own if parameter.requires_grad),
                    "parameter_bytes": sum(parameter.numel() * parameter.element_size() for parameter in own),
                    "saved_bytes": saved,
                }
            )
    return layers


def _row(layer: dict[str, Any]) -> list[str]:
    shapes = ["×".join(map(str, shape)) or "1" for shape in layer["output_shapes"]]
    frozen = layer["parameters"] - layer["trainable_parameters"]
    return [
        layer["name"] or "(model)",
        layer["type"],
        "" if layer["calls"] == 1 else str(layer["calls"]),
        ", ".join(shapes[:_MOST_SHAPES_SHOWN] + ["…"] * (len(shapes) > _MOST_SHAPES_SHOWN)),
        *(f"{count:,}" if count else "" for count in (layer["parameters"], frozen)),
        size_text(layer["saved_bytes"]) if layer["saved_bytes"] else "",
    ]
