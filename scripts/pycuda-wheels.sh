#!/usr/bin/env bash
# Build a folder of wheels (pycuda and all it needs except numpy) on a Linux
# machine that may have no GPU, no CUDA driver and no CUDA toolkit.
#
# Usage:    scripts/pycuda-wheels.sh PYTHON OUT_DIR      e.g. .venv/bin/python .whl
# Install:  PYTHON -m pip install --no-index --no-deps OUT_DIR/*.whl
#
# Needs gcc, g++ and PYTHON's C headers. The CUDA headers come from CUDA_HOME,
# else from the nvcc on PATH, else from NVIDIA's wheels for CUDA_RELEASE
# (default 13.0). The target needs the same CPU type and Python version, a glibc
# and libstdc++ at least as new as the builder's, and a driver at least as new
# as those headers.
# A second run with the same inputs does nothing; delete OUT_DIR to rebuild.
set -euo pipefail

PYCUDA_VERSION=2026.1

die() { echo "pycuda-wheels: $*" >&2; exit 1; }

[[ $# -eq 2 && -n $2 ]] || die "usage: ${0##*/} PYTHON OUT_DIR   (e.g. .venv/bin/python .whl)"
python=$1
out=$(realpath -m -- "$2")
release=${CUDA_RELEASE:-13.0}

command -v "$python" >/dev/null || die "'$python' is not a Python interpreter"
command -v g++ >/dev/null || die "g++ is not installed"
[[ -f $("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    die "$python has no C headers (on Debian and Ubuntu, install python3-dev)"
py_version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')

# Ask nvcc for its root: the nvcc on PATH may be a wrapper script, which is
# what defeats pycuda's own guess.
cuda=${CUDA_HOME:-}
if [[ -z $cuda ]] && command -v nvcc >/dev/null; then
    cuda=$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p')
fi
cuda_version=wheels-$release
if [[ -n $cuda ]]; then
    for header in cuda.h cudaProfiler.h; do
        [[ -f $cuda/include/$header ]] || die "no include/$header under '$cuda'"
    done
    cuda=$(realpath -- "$cuda")
    cuda_version=$(awk '$1 == "#define" && $2 == "CUDA_VERSION" {print $3}' "$cuda/include/cuda.h")
fi

# The stamp holds the inputs, then a checksum of each wheel this script wrote.
stamp=$out/.pycuda-wheels
key="# pycuda=$PYCUDA_VERSION python=$py_version cuda=$cuda_version $(uname -m) $(cksum <"$0")"
if [[ -f $stamp && $(head -n1 "$stamp") == "$key" ]] &&
    (cd "$out" && tail -n+2 "$stamp" | sha256sum --check --status 2>/dev/null); then
    echo "$out is up to date"
    exit 0
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m venv "$work/venv"
python=$work/venv/bin/python
pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }

if [[ -z $cuda ]]; then
    suffix=
    [[ $release == 12.* ]] && suffix=-cu12
    pip install --no-deps --target "$work/headers" \
        "nvidia-cuda-runtime$suffix==$release.*" "nvidia-cuda-profiler-api$suffix==$release.*"
    cuda=$work/cuda
    mkdir -p "$cuda/include"
    find "$work/headers" \( -name cuda.h -o -name cudaProfiler.h \) -exec cp {} "$cuda/include" \;
fi

# A stub libcuda made from the headers, for linking and for the import check.
# Every call returns 34 (CUDA_ERROR_STUB_LIBRARY). It stays out of the wheel.
mkdir "$work/stub"
printf '#include <cuda.h>\n#include <cudaProfiler.h>\n' |
    gcc -E -P -I"$cuda/include" -x c - |
    grep -oP '\bcu[A-Z]\w*(?=\s*\()' | sort -u |
    sed 's/.*/int &(void) { return 34; }/' |
    gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$work/stub/libcuda.so.1" -x c -
ln -s libcuda.so.1 "$work/stub/libcuda.so"

# pycuda takes its build settings from siteconf.py, not from the environment.
# Without curand, libcuda is the only CUDA library that it links.
echo "Building pycuda $PYCUDA_VERSION for Python $py_version (takes minutes)"
pip install setuptools wheel 'numpy>=2'
pip download --no-deps --no-binary pycuda --no-build-isolation -d "$work" "pycuda==$PYCUDA_VERSION"
tar -xzf "$work/pycuda-$PYCUDA_VERSION.tar.gz" -C "$work"
src=$work/pycuda-$PYCUDA_VERSION
cat >"$src/siteconf.py" <<CONF
CUDA_ROOT = "$cuda"
CUDADRV_LIB_DIR = ["$work/stub"]
CUDA_ENABLE_CURAND = False
CXXFLAGS = ["-O1", "-g0", "-w"]
LDFLAGS = ["-s"]
CONF
# Plain compiler and link commands keep the interpreter's rpath out of the wheel.
CC=gcc CXX=g++ LDSHARED="gcc -shared" LDCXXSHARED="g++ -shared" \
    pip wheel --no-build-isolation --prefer-binary -w "$work/wheels" "$src"

# Check the set by installing it offline and importing it against the stub.
pip install --no-index --no-deps "$work"/wheels/*.whl
pip check
(cd "$work" && LD_LIBRARY_PATH=$work/stub${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    "$python" -c 'import pycuda.driver, pycuda.gpuarray, pycuda.tools')

# Replace an earlier run's wheels: two versions of a package stop an install.
mkdir -p "$out"
if [[ -f $stamp ]]; then
    tail -n+2 "$stamp" | while read -r _ name; do rm -f -- "$out/${name##*/}"; done
fi
cp "$work"/wheels/*.whl "$out"
(cd "$work/wheels" && echo "$key" && sha256sum -- *.whl) >"$stamp"
du -ch "$out"/*.whl
