"""What fails under Wine through no fault of oocgbm."""

import ctypes
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

needs_lightgbm_folds = pytest.mark.skipif(IS_WINE, reason="under Wine, LightGBM's own cv differs from its cv on Linux")
