"""Runs a test's body in a process of its own that has the stand-in driver loaded.

A driver cannot be unloaded and a fault lasts, so in pytest's process it would change every later test.
"""

import ctypes
import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest


def run_isolated(test, arguments, environment):
    context = multiprocessing.get_context("forkserver")  # no driver in it, and the imports are paid for once
    context.set_forkserver_preload(["pytest", "gpukit.backends.choice"])
    with ProcessPoolExecutor(1, context) as pool:
        failure = pool.submit(_child, test.__module__, test.__name__, arguments, dict(environment)).result()
    if failure:
        pytest.fail(failure, pytrace=False)


def _child(module, name, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    ctypes.CDLL(environment["STANDIN_LIBRARY"])  # LD_LIBRARY_PATH was read when the process began
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except BaseException as error:
        # Assertions are not rewritten here, so show the values behind them.
        frame = error.__traceback__.tb_next.tb_frame
        values = "".join(f"    {key} = {value!r:.300}\n" for key, value in frame.f_locals.items())
        return f"{traceback.format_exc()}\n{values}"
    return None
