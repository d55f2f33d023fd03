"""Stands in for SGLang's compiled kernels, which it imports on a CPU without AMX but does not call.

Any name can be imported from this package or its submodules. Calling one raises.
"""

import importlib.abc
import importlib.machinery
import sys


class _MissingKernel:
    def __init__(self, name):
        self.__name__ = name

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{self.__name__}")

    def __getattr__(self, name):
        return __getattr__(name)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _MissingKernel(name)


class _SubmoduleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.startswith("sgl_kernel."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_SubmoduleFinder())
