"""Installs the committed project from a wheel made from its sdist, and from a git URL, and runs each elsewhere."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = """
import torch, mmd_cuda, mmd_cuda._C, mmd_cuda.triton_kernels.launch as launch
assert all(module.__file__.startswith({folder!r}) for module in (mmd_cuda, mmd_cuda._C, launch))
x = torch.zeros(1, 3, device="cuda" if torch.cuda.is_available() else "cpu")
assert abs(mmd_cuda.get_MMD(x, x + 1).item() - 6.186276) < 1e-5
print(mmd_cuda.explain(x, x + 1))
"""


def python(*arguments, **options):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, **options)


with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["git", "clone", "-q", ROOT, f"{folder}/clone"], check=True)
    python("-m", "build", "--outdir", f"{folder}/dist", f"{folder}/clone", stdout=subprocess.DEVNULL)
    for name, source in (("wheel", next(Path(folder, "dist").glob("*.whl"))), ("git", f"git+{ROOT.as_uri()}")):
        target = f"{folder}/{name}"
        python("-m", "pip", "install", "-q", "--no-deps", "--target", target, source)
        python("-c", PROGRAM.format(folder=target), cwd=folder, env={**os.environ, "PYTHONPATH": target})
        print(f"installed from {name}: ok")
