"""Runs first in each Python that a test starts, so that all share one list of transformers' models.

transformers makes that list by reading thousands of its files at every import, which takes a third
of a tiny job's time.
"""

import os
import pickle
import sys
from importlib.machinery import PathFinder

MODULE, LIST = "transformers.utils.import_utils", os.environ.get("DISTQ_TEST_MODEL_LIST", "")


class SharedList:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            scan = module.define_import_structure
            with open(LIST, "rb") as file:
                known = pickle.load(file)
            module.define_import_structure = lambda path, prefix=None: (
                known.get((str(path), prefix)) or scan(path, prefix)
            )

        spec.loader.exec_module = exec_module
        return spec


if os.path.exists(LIST):  # a bare test host has a /tmp of its own
    sys.meta_path.insert(0, SharedList)
