#!/usr/bin/env bash
# Runs the encoders' tests for 64-bit Arm on an x86 Debian or Ubuntu: tests/arm/under_qemu.sh FOLDER [PYTEST ARGUMENTS]
# Python, its packages and ggml are all Arm's own, and are kept in FOLDER. Nothing is installed on the system.
set -euo pipefail

for program in qemu-aarch64 aarch64-linux-gnu-g++; do
  command -v $program >/dev/null || { echo "$program is missing: apt install qemu-user g++-aarch64-linux-gnu"; exit 1; }
done
mkdir -p "$1"
folder=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
export PATH=$PWD/.venv/bin:$PATH

if [[ ! -e $folder/root ]]; then
  mkdir -p "$folder"/apt/{lists,archives}/partial
  touch "$folder/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$folder/apt"
    -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends libstdc++6
  for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder/unpacking"; done
  mv "$folder/unpacking" "$folder/root"
fi
if [[ ! -e $folder/python ]]; then
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --prefix "$folder/python" --platform linux-aarch64 \
    --channel conda-forge "python=$(cat .python-version)"
fi
arm_python=(qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" "$folder/python/bin/python3")

if [[ ! -e $folder/packages ]]; then
  version=$("${arm_python[@]}" -c 'import platform; print(platform.python_version())')
  pip install --quiet --target "$folder/packages" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --constraint envs/requirements.txt \
    llvmlite numpy platformdirs pydantic pytest pyyaml
fi

# As ggufmake builds it. Set CONTRACT=fast to see what a stock build does instead.
build=$folder/ggml-${CONTRACT:=off}
if [[ ! -e $build/library.done ]]; then
  tree=$(python -c 'from ggufmake.llama.tree import PINNED; print(PINNED.folder)')
  cmake -S "$tree" -B "$build/cmake" -GNinja --log-level ERROR -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_FLAGS="-ffp-contract=$CONTRACT" -DGGML_OPENMP=OFF \
    -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
  cmake --build "$build/cmake" --target ggml-base
  python -c 'import json; from ggufmake.llama import build, headers, tree
print(json.dumps(headers.declarations(tree.PINNED, build.HEADERS["library"])))' \
    >"$build/library.declarations.json"
  printf cmake >"$build/library.done"
fi

# The tests that start further processes are left out: the kernel would have to know of qemu.
GGUFMAKE_CACHE=$folder/cache ARM_BUILD=$build PYTHONPATH=scripts:tests/arm:$folder/packages \
  "${arm_python[@]}" -m pytest --noconftest -p arm_fixtures -p no:cacheprovider tests/test_encoders.py "$@"
