"""Builds the extension from the real sources with g++, against the stand-in headers of this folder."""

import fcntl
import importlib.util
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import ninja
import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SANITIZERS = "-O1 -g -fsanitize=address,undefined --param asan-stack=0 -fno-sanitize-recover=all"


def build(sanitized):
    folder = ROOT / "build" / ("fibers-sanitized" if sanitized else "fibers")
    folder.mkdir(parents=True, exist_ok=True)
    includes = " ".join(f'-I"{path}"' for path in (HERE, pybind11.get_include(), sysconfig.get_path("include")))
    flags = f"-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE {includes}"
    flags += " " + (SANITIZERS if sanitized else "-O2")
    sources = [source.name for pattern in ("*.cu", "*.cpp") for source in sorted((ROOT / "csrc").glob(pattern))]
    rules = [
        f"rule compile\n  command = g++ {flags} -MD -MF $out.d -x c++ -c $in -o $out\n  depfile = $out.d",
        f"rule link\n  command = g++ {flags} -shared $in -o $out",
        *[f"build {name}.o: compile ../../csrc/{name}" for name in sources],
        f"build _C.so: link {' '.join(name + '.o' for name in sources)}",
    ]
    with open(folder / "lock", "w") as lock:  # test workers build side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(rules) + "\n")
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", folder], check=True)
    return folder / "_C.so"


@cache
def load(sanitized=False):
    spec = importlib.util.spec_from_file_location("fibers._C", build(sanitized))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
