"""The entry point that torch calls at the end of `import torch`, in every process."""

from elbowroom import _native
from elbowroom._install import install_with


def on_torch_import() -> None:
    try:
        settings = _native.Settings.from_environment()
        if settings is None:
            return
        install_with(settings, settings.origins or None)

        from elbowroom._process.exit_report import Reporter
        from elbowroom._torch.optimizer_steps import warn_of_growth

        Reporter(settings).start()
        warn_of_growth()
    except (ValueError, RuntimeError) as error:
        # Torch would bury any other exception under two tracebacks and the wrong remedy.
        raise SystemExit(f"elbowroom: {error}") from None
