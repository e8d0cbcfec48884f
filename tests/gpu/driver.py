"""Compiles and loads `driver.cpp`. Import it before torch, which looks for its backends only once."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def build():
    """The library's path. It is compiled once for each torch."""
    source, torch = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    identity = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')} {source.read_text()}".encode())
    library = Path(tempfile.gettempdir(), f"simulated-cuda-{os.getuid()}-{identity.hexdigest()[:16]}.so")
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        flags = f"-std=c++20 -shared -fPIC -I{torch}/include -L{torch}/lib -Wl,-rpath,{torch}/lib -lc10 -ltorch_cpu"
        subprocess.run(["c++", source, *flags.split(), "-o", draft], check=True)
        draft.replace(library)
    return library


if "torch" in sys.modules:
    raise ImportError("Import the simulated GPU before torch, which has looked for its backends by now.")
hollow = ctypes.c_bool.in_dll(ctypes.CDLL(build()), "hollow")
