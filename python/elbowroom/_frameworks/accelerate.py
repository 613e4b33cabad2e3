"""The adapter for Accelerate."""

from elbowroom._torch.grad_scaler import reset_grad_scaler

# The attribute in which its optimizer wrapper keeps the real optimizer.
INNER_OPTIMIZER = "optimizer"
# The file and the function that search for the largest batch. Nothing spills while it runs.
BATCH_SIZE_SEARCH = ("accelerate/utils/memory.py", "decorator")


def reset_after_failed_step(accelerator: object) -> None:
    reset_grad_scaler(getattr(accelerator, "scaler", None))
