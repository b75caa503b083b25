"""Teaches Triton 3.2 and 3.3, on which Huawei's and Intel's packages are built, the later syntax that kernels use."""

import ast
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator


def bridge() -> None:
    make_range, assign = tl.range.__init__, CodeGenerator.visit_Assign

    def field(self: Any, name: str) -> Any:
        """Of a named tuple that is a constant."""
        if name not in getattr(vars(self).get("value"), "_fields", ()):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.value, name))

    def unflattened_range(self: Any, *args: Any, flatten: bool = False, **options: Any) -> None:
        make_range(self, *args, **options)

    def assign_whole_tuples(self: Any, node: Any) -> None:
        """Left alone, it would give the name the first member."""
        if not (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)):
            return assign(self, node)
        self.lscope["_value"] = value = self.visit(node.value)
        if isinstance(value, tuple):
            self.set_value(node.targets[0].id, value)
        else:
            assign(self, ast.Assign(node.targets, ast.copy_location(ast.Name("_value", ast.Load()), node)))
        del self.lscope["_value"]

    tl.constexpr.__getattr__, tl.range.__init__ = field, unflattened_range
    if not hasattr(tl, "tuple"):
        CodeGenerator.visit_Assign = assign_whole_tuples
