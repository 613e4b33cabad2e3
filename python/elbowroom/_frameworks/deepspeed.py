"""The adapter for DeepSpeed."""


def is_partitioned(weight: object) -> bool:
    """Whether ZeRO stage 3 has divided the weight among the ranks, which leaves the tensor empty."""
    return hasattr(weight, "ds_id")
