"""Puts the adapters in the place of `liger_kernel`, in this process and in those that it starts."""

import os
import sys

from tigon.compat.liger import paths
from tigon.compat.liger.adapting import REPLACED
from tigon.compat.liger.startup import sitecustomize
from tigon.compat.liger.startup.sitecustomize import FOLDER, PACKAGE


def install() -> None:
    """Make `liger_kernel` mean Tigon's adapters, whether or not Liger is installed. A second call changes nothing.

    Child processes inherit this through PYTHONPATH. It is an error if the real Liger has been imported already.
    """
    found = sys.modules.get(PACKAGE)
    if found is not None and not paths.is_adapter(found):
        raise RuntimeError(
            f"Liger Kernel is already imported, from {getattr(found, '__file__', None)}, and the code that imported it "
            "would go on using it. Call tigon.compat.liger.install() first, or start the program with `tigon run`."
        )
    if found is None:
        sys.modules.pop(PACKAGE, None)  # None there forbids the import
    sitecustomize.add_finder()
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_folders()])
    _forget_availability()


def uninstall() -> None:
    """Undo `install()`, and stop patching new models. Patched models and imported names stay Tigon's."""
    from tigon.compat.liger import construction, megatron_patch

    construction.stop()
    megatron_patch.stop()
    REPLACED.clear()
    sitecustomize.remove_finder()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == PACKAGE and paths.is_adapter(module):
            del sys.modules[name]
    if others := _other_folders():
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    else:
        os.environ.pop("PYTHONPATH", None)
    _forget_availability()


def _other_folders() -> list[str]:
    folders = os.environ.get("PYTHONPATH")
    return [folder for folder in folders.split(os.pathsep) if folder != FOLDER] if folders else []


def _forget_availability() -> None:
    """Clears transformers' cached answer to whether Liger is installed."""
    check = getattr(sys.modules.get("transformers.utils.import_utils"), "is_liger_kernel_available", None)
    if check is not None and hasattr(check, "cache_clear"):
        check.cache_clear()
