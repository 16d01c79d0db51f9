"""Packages that only some tests need."""

import importlib
import os

import pytest


def needs(module, version=None):
    """The module, of that version or a later one. Otherwise a test is skipped, but CI must run them all."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module, version)
