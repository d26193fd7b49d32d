"""What fails under Wine through no fault of oocgbm."""

import ctypes
import sys

import pytest

_IS_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

lists_listeners = pytest.mark.skipif(_IS_WINE, reason="Wine does not say which process listens on a port")
