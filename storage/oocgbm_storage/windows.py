"""The calls on files that Windows has and Python does not offer."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import os
    from ctypes import wintypes

    _GENERIC_READ, _FILE_READ_ATTRIBUTES = 0x80000000, 0x80
    _SHARE_WITH_ALL, _OPEN_EXISTING, _NO_BUFFERING = 7, 3, 0x20000000
    # FILE_BASIC_INFO has the times of creation, access, writing and change, and then the attributes.
    _BASIC_INFO, _BasicInfo, _CHANGE_TIME = 0, ctypes.c_int64 * 5, 3

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE

    def _open(location: str, access: int, flags: int) -> int:
        access_mask = wintypes.DWORD(access)
        handle = _kernel.CreateFileW(location, access_mask, _SHARE_WITH_ALL, None, _OPEN_EXISTING, flags, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def open_unbuffered(location: str) -> int:
        """Return a descriptor whose reads bypass the page cache, and must be aligned as under O_DIRECT."""
        return _open(location, _GENERIC_READ, _NO_BUFFERING)

    def change_time(location: str) -> int:
        """Return when a file last changed in any way, in Windows's own unit. Its `st_ctime` is when it was made."""
        descriptor, info = _open(location, _FILE_READ_ATTRIBUTES, 0), _BasicInfo()
        try:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
            if not _kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info)):
                raise ctypes.WinError(ctypes.get_last_error())
            return info[_CHANGE_TIME]
        finally:
            os.close(descriptor)
