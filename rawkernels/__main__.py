"""`python -m rawkernels` is the `rawkernels` command."""

import sys
from importlib import import_module

# Loaded by name, because this package otherwise knows nothing of the model layer.
sys.exit(import_module("rawkernels.model._cli").main())
