"""Builds the operator libraries. A build that fails leaves a working install, and a note of why."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The stable ABI of torch 2.10: one binary loads under that release and every later one.
TORCH_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
HEADERS = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cuh"))
CPU = Extension("nodulenet.ops.libnodulenet_cpu", ["csrc/schemas.cpp", "csrc/cpu/backend.cpp"], depends=HEADERS)
CUDA = Extension("nodulenet.ops.libnodulenet_cuda", ["csrc/cuda/backend.cu"], depends=HEADERS)
REPORT = "build_report.json"
ARCHITECTURE_NAMES = {"Turing": "7.5", "Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}


class BuildSkipped(Exception):
    """There is no use for this library here, so its absence needs no warning."""


def architecture_flags(toolkit: int) -> list[str]:
    """nvcc flags for TORCH_CUDA_ARCH_LIST. No GPU is asked, since the build machine may have none."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or "6.0;7.0;" * (toolkit < 13) + "7.5;8.0;8.6;9.0+PTX"
    for name, numbers in ARCHITECTURE_NAMES.items():
        listed = listed.replace(name, numbers)
    flags = []
    for entry in listed.replace(";", " ").split():
        number = entry.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def find_nvcc() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [f"{home}/bin/nvcc" for home in homes if home] or ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(place):
            return found
    raise FileNotFoundError("nvcc was not found; install the CUDA toolkit or set CUDA_HOME")


def toolkit_version() -> int:
    release = re.search(r"release (\d+)", subprocess.check_output([find_nvcc(), "--version"], text=True))
    if release is None:
        raise OSError("nvcc does not say its version")
    return int(release[1])


def cpu_command(torch_root: Path) -> list[str]:
    # The kernels have their own vectors; the compiler would only bloat their scalar tails.
    arithmetic = ["-fno-tree-vectorize", "-ffp-contract=fast", "-fno-math-errno"]
    common = [TORCH_ABI, f"-I{torch_root / 'include'}", "-Wno-psabi", *CPU.sources]
    if sys.platform == "win32":
        # cl.exe lacks the vector extension that the kernels use. clang-cl has it, with MSVC's flags, headers and ABI.
        msvc = ["/std:c++17", "/O2", "/EHsc", "/MD", "/LD", "/utf-8", "/DNOMINMAX"]
        clang = [f"/clang:{flag}" for flag in (*arithmetic, "--rtlib=compiler-rt")]  # for __builtin_cpu_supports
        return [os.environ.get("CXX", "clang-cl"), *msvc, *clang, *common, str(torch_root / "lib/torch_cpu.lib")]
    compiler = os.environ.get("CXX", "c++").split()
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", *arithmetic]
    # No rpath: torch is loaded first, and it may not be the copy that this was built against.
    return [*compiler, *flags, *common, f"-L{torch_root / 'lib'}", "-ltorch_cpu"]


def cuda_command(torch_root: Path) -> list[str]:
    host = "/MD,/EHsc" if sys.platform == "win32" else "-fPIC,-fvisibility=hidden"
    flags = ["-std=c++17", "-O3", "-shared", "-DUSE_CUDA", "--expt-relaxed-constexpr", f"-Xcompiler={host}"]
    torch_flags = [TORCH_ABI, f"-I{torch_root / 'include'}", f"-L{torch_root / 'lib'}", "-ltorch_cpu", "-ltorch_cuda"]
    return [find_nvcc(), *flags, *architecture_flags(toolkit_version()), *CUDA.sources, *torch_flags]


def compile_command(extension: Extension) -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    if extension.name == CPU.name:
        return cpu_command(root)
    if torch.version.cuda is None:
        raise BuildSkipped("it was built against a torch without CUDA")
    return cuda_command(root)


class BuildLibraries(build_ext):
    """The libraries are loaded by torch and use nothing of Python, so they are plain shared objects."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        self.inplace = self.inplace or self.editable_mode
        folder = Path(self.get_ext_fullpath(CPU.name)).parent
        folder.mkdir(parents=True, exist_ok=True)
        problems = {name: self.build(extension) for name, extension in (("cpu", CPU), ("cuda", CUDA))}
        toolkit = None if problems["cuda"] else toolkit_version()
        (folder / REPORT).write_text(json.dumps(problems | {"cuda_toolkit": toolkit}, indent=2))

    def build(self, extension: Extension) -> str | None:
        """Returns why the library was not built, or None if it was."""
        target = Path(self.get_ext_fullpath(extension.name))
        target.unlink(missing_ok=True)
        try:
            subprocess.run([*compile_command(extension), "-o", str(target)], check=True, capture_output=True, text=True)
        except BuildSkipped as reason:
            return str(reason)
        except subprocess.CalledProcessError as error:
            problem = f"{error.cmd[0]} failed with status {error.returncode}: {(error.stderr or '').strip()[:2000]}"
        except (OSError, ImportError) as error:
            problem = str(error)
        else:
            return None
        print(f"warning: {target.name} was not built, so PyTorch fallbacks will run: {problem}", file=sys.stderr)
        return problem


setup(
    ext_modules=[CPU, CUDA],
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
