"""Reading and writing tensor files. `file_formats.py` lists the formats."""

from tcompiler.io.writing import check_writable, write

__all__ = ["check_writable", "write"]
