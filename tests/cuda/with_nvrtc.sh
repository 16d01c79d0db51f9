#!/bin/sh
# Compiles every CUDA kernel with another version of NVRTC, in an environment of its own. Needs no GPU.
#
#   tests/cuda/with_nvrtc.sh 12.9 [pytest args]
set -eu

version=${1:?"name a version of NVRTC, such as 12.9"}
shift
major=${version%%.*}
cd "$(dirname "$0")/../.."
python=build/nvrtc-$version/bin/python

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "build/nvrtc-$version"
"$python" -m pip install --quiet --disable-pip-version-check -e . pytest pytest-timeout nvmath-python \
    "cupy-cuda${major}x" "cuda-bindings==$major.*" "cuda-toolkit[nvrtc]==$version.*"
loaded=$("$python" -c 'from rawkernels.cuda.compiler import nvrtc_version; print(nvrtc_version())')
[ "${loaded%%,*}" = "$version" ] || { echo "NVRTC $loaded was loaded, not $version" >&2; exit 1; }
exec "$python" -m pytest tests/cuda/test_compile.py "$@"
