"""Puts Tigon's kernels into an existing model. Modules are recognised by what they compute, and not by their names.

`docs/architecture.md` follows a call through this package. `__all__` is public; the other names imported here are for
Tigon's other packages.
"""

from tigon.patching import migration
from tigon.patching.adapters import applied_adapters, is_dense, is_lora
from tigon.patching.api import patch, unpatch
from tigon.patching.batch.bounds import Padding
from tigon.patching.collectives import may_communicate
from tigon.patching.guards import has_global_hooks, interference, is_plain_linear, must_be_called, runs_class_forward
from tigon.patching.loss import trl_hint
from tigon.patching.loss.lazy import materialised
from tigon.patching.loss.outputs import keeping_positions
from tigon.patching.loss.owner import Owner, find_owners, head_layer, inherited_forward, is_deferring
from tigon.patching.mixers.packages import in_pytorch
from tigon.patching.modules.norms import is_centred
from tigon.patching.modules.rebind import names_read
from tigon.patching.report import PatchReport, explain
from tigon.patching.swap import Fusion, fuse, fusion_of, restore, unfuse

__all__ = ["PatchReport", "explain", "patch", "restore", "unpatch"]

migration.register()
