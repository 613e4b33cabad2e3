"""The entry point that torch calls at the end of `import torch`, in every process."""

from elbowroom import _native
from elbowroom._install import install_with


def on_torch_import() -> None:
    try:
        settings = _native.Settings.from_environment()
        if settings is None:
            return
        install_with(settings)
    except (ValueError, RuntimeError) as error:
        # Torch would bury any other exception under two tracebacks and the wrong remedy.
        raise SystemExit(f"elbowroom: {error}") from None

    from elbowroom._reporter import Reporter

    Reporter(settings.summary, settings.quiet).start()
