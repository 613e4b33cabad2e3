"""An autograd function made of Triton kernels."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _times_square(factor, inputs, outputs, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(inputs + at, mask=at < count)
    tl.store(outputs + at, tl.load(factor + at, mask=at < count) * value * value, mask=at < count)


def times_square(factor, inputs):
    outputs = torch.empty_like(inputs)
    _times_square[(triton.cdiv(inputs.numel(), BLOCK),)](factor.contiguous(), inputs, outputs, inputs.numel(), BLOCK)
    return outputs


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return times_square(inputs, inputs)

    @staticmethod
    def backward(context, gradient):
        return 3 * times_square(gradient, *context.saved_tensors)
