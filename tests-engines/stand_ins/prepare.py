"""python prepare.py FOLDER: puts vLLM and FlashInfer there, without their compiled parts.

vLLM's extension needs the very torch that it was built with. A module takes its place, with the
signatures of its operators as read from the binaries.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

WHEELS = ("vllm==0.35.0", "flashinfer-python==0.7.6.post1")
EXTENSIONS = {
    "_C": "vllm/_C_stable_libtorch.abi3.so",
    "_moe_C": "vllm/_moe_C_stable_libtorch.abi3.so",
}
SIGNATURE = re.compile(rb"(?<=\0)\w+(?:\.\w+)? ?\([ -~]*\) *-> *[ -~]+(?=\0)")


def unpack(wheels, folder):
    signatures = {}
    for path in wheels.glob("*.whl"):
        with ZipFile(path) as wheel:
            names = wheel.namelist()
            left_out = re.compile(r"\.so$|^flashinfer/data/|^vllm/third_party/(deep_gemm|fmha)")
            wheel.extractall(folder, [it for it in names if not left_out.search(it)])
            for space, name in EXTENSIONS.items():
                if name in names:
                    signatures[space] = [it.decode() for it in SIGNATURE.findall(wheel.read(name))]
    module = f"import torch_operators\n\ntorch_operators.declare({signatures!r})\n"
    (folder / "vllm/_C_stable_libtorch.py").write_text(module)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as wheels:
        download = "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", wheels
        subprocess.run([sys.executable, "-m", *download, *WHEELS], check=True)
        unpack(Path(wheels), Path(sys.argv[1]))
