"""The adapter for Accelerate."""

from elbowroom._torch.grad_scaler import reset_grad_scaler

# The attribute in which its optimizer wrapper keeps the real optimizer.
INNER_OPTIMIZER = "optimizer"


def reset_after_failed_step(accelerator: object) -> None:
    reset_grad_scaler(getattr(accelerator, "scaler", None))
