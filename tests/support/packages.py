"""Packages that only some tests need."""

import importlib
import os

import pytest


def needs(module):
    """The module. Without it a test is skipped, except in CI, which must run them all."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)
