"""Builds the CUDA extension with nvcc and ninja. It links a static CUDA runtime and no libtorch.

MMD_CUDA_ARCHS lists the targets, such as "80;90". MMD_CUDA_HOME names a toolkit.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

ARCHS = os.environ.get("MMD_CUDA_ARCHS", "75;80;86;90;100;120").split(";")  # sm_86 code also runs on sm_89


def find_toolkit() -> Path:
    """The one named, else NVIDIA's wheels in the build environment, else the system's."""
    wheels, nvcc = importlib.util.find_spec("nvidia"), shutil.which("nvcc")
    candidates = [
        os.environ.get("MMD_CUDA_HOME"),
        *[Path(folder, "cu13") for folder in (wheels.submodule_search_locations if wheels else [])],
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ]
    for root in (Path(candidate) for candidate in candidates if candidate):
        if (root / "bin/nvcc").exists() and (root / "include/cuda_runtime.h").exists():
            return root
    raise SystemExit("No CUDA compiler found: install with pip, which fetches one, or set MMD_CUDA_HOME.")


def escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class BuildWithNvcc(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        toolkit, folder = find_toolkit(), Path(self.build_temp).resolve()
        sources = sorted(Path("csrc").resolve().glob("*.cu"))
        targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in ARCHS]
        targets.append(f"-gencode=arch=compute_{ARCHS[-1]},code=compute_{ARCHS[-1]}")
        flags = "-O3 -std=c++17 -Xfatbin=-compress-all -Xcompiler=-fPIC,-fvisibility=hidden"
        rules = [
            "rule nvcc",
            f'  command = "{escaped(toolkit)}/bin/nvcc" {flags} {" ".join(targets)} -MD -MF $out.d -c $in -o $out',
            "  depfile = $out.d",
            *[f"build {source.stem}.o: nvcc {escaped(source)}" for source in sources],
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(rules) + "\n")
        subprocess.run(["ninja", "-C", folder], check=True)
        runtime = next(toolkit.glob("lib*/libcudart_static.a"))
        extension.extra_objects = [*[str(folder / f"{source.stem}.o") for source in sources], str(runtime)]
        extension.depends = [*extension.extra_objects, "csrc/job.h"]
        super().build_extension(extension)


extension = Pybind11Extension(
    "mmd_cuda._C",
    ["csrc/bindings.cpp", "csrc/layout.cpp"],
    cxx_std=17,
    libraries=["dl", "rt", "pthread"],
    extra_link_args=["-Wl,--exclude-libs,ALL", "-s"],
)
setup(ext_modules=[extension] if sys.platform == "linux" else [], cmdclass={"build_ext": BuildWithNvcc})
