#!/usr/bin/env bash
# Builds the files of a release in dist/: for each platform, a wheel and a tarball of librift.
#   build_wheels.sh [linux-x86_64] [linux-aarch64] [macos-arm64] [sdist]      all, by default
# Runs on x86-64 Linux, and needs python3, cc, micromamba, pkg-config and, for AArch64, qemu-user.
# It installs all else in build/wheels, and a second run builds only what has changed.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD work=$PWD/build/wheels
most_bytes=60000000

fail() {
    echo "$0: $*" >&2
    exit 1
}

install_tools() {
    [[ -d $work/tools ]] || python3 -m venv "$work/tools"
    PATH=$work/tools/bin:$PATH
    pip install --quiet "pip>=25.1"
    pip install --quiet --group release
}

install_compilers() { # packages of conda-forge
    local prefix=$folder/compilers
    if [[ $(cat "$prefix/asked" 2>/dev/null) != "$*" ]]; then
        micromamba create --yes --quiet --prefix "$prefix" -c conda-forge "$@"
        echo "$*" >"$prefix/asked"
    fi
    export PATH=$prefix/bin:$PATH CUDA_PATH=$prefix
}

# conda's gcc makes every library search its own folder, which users do not have.
remove_run_paths() { # a folder
    find "$1" -type f \( -name '*.so' -o -name '*.so.*' \) -exec patchelf --remove-rpath {} +
}

build_wheel() {
    python -m build --wheel --no-isolation --outdir "$stage" -Cbuild-dir="$folder/build" \
        -Csetup-args=--cross-file="$root/scripts/wheels/$platform.ini" -Csetup-args=-Dc_link_args=-s
    wheel unpack --dest "$stage/unpacked" "$stage"/*.whl
    [[ $platform != linux-* ]] || remove_run_paths "$stage/unpacked"
    wheel pack --dest-dir "$stage" "$stage"/unpacked/*
    wheel=$stage/$(wheel tags --platform-tag="$tag" --remove "$stage"/*.whl)
}

# In the wheel's build folder, so that the kernels are compiled once for both.
build_tarball() {
    local version name
    version=$(basename "$wheel" | cut -d- -f2)
    name=librift-$version-$platform
    meson setup --reconfigure "$folder/build" -Dpython=false --prefix="/$name" --libdir=lib \
        -Dpkgconfig.relocatable=true
    meson install -C "$folder/build" --destdir "$stage"
    library=$stage/$name tarball=$stage/$name.tar.gz
    [[ $platform != linux-* ]] || remove_run_paths "$library"
    tar --create --gzip --owner=0 --group=0 --file "$tarball" -C "$stage" "$name"
}

# auditwheel names the oldest glibc that a wheel can run on, unless it needs another library too.
check_wheel() {
    (($(stat --format=%s "$wheel") < most_bytes)) || fail "$wheel is too large"
    [[ $platform == linux-* ]] || return 0
    local report
    report=$(auditwheel show "$wheel" | tr '\n' ' ')
    [[ $report =~ platform\ tag:\ +\"manylinux_2_([0-9]+)_ ]] && ((BASH_REMATCH[1] <= 28)) ||
        fail "$tag is the wrong tag: $report"
    echo "auditwheel confirms $tag"
}

# Links the C example, far from the prefix that the library was built for. On Linux it then runs
# on the compiler's own glibc 2.28, beside which there is no OpenMP.
check_tarball() {
    local flags system program=$stage/train
    read -ra flags < <(PKG_CONFIG_PATH=$library/lib/pkgconfig pkg-config --cflags --libs rift)
    "${cc[@]}" examples/c/train.c "${flags[@]}" -o "$program"
    if [[ $platform == macos-* ]]; then
        grep --quiet @rpath/librift "$program" || fail "a program would not find $library"
        return
    fi
    patchelf --remove-rpath "$program"
    system=$("${cc[@]}" -print-sysroot)/lib64
    "${emulator[@]}" "$system/ld-2.28.so" --inhibit-cache --library-path "$system:$library/lib" \
        "$program" | grep "step 300"
}

build_platform() {
    folder=$work/$platform stage=$work/$platform/stage emulator=()
    case $platform in
    linux-x86_64)
        # CUDA 12 serves drivers from 525 on. The benchmarks were made with gcc 12.
        tag=manylinux_2_28_x86_64 cc=(x86_64-conda-linux-gnu-gcc)
        install_compilers gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
            cuda-nvcc-impl cuda-cudart-static cuda-version=12.9
        ;;
    linux-aarch64)
        tag=manylinux_2_28_aarch64 cc=(aarch64-conda-linux-gnu-gcc) emulator=(qemu-aarch64)
        install_compilers gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28
        ;;
    macos-arm64) tag=macosx_13_0_arm64 cc=(python -m ziglang cc -target aarch64-macos.13.0) ;;
    *) fail "$platform is not a platform" ;;
    esac
    rm -rf "$stage"
    build_wheel
    check_wheel
    build_tarball
    check_tarball
    mv "$wheel" "$tarball" dist/
}

(($# > 0)) || set -- linux-x86_64 linux-aarch64 macos-arm64 sdist
install_tools
mkdir -p dist
for platform in "$@"; do
    if [[ $platform == sdist ]]; then
        python -m build --sdist --no-isolation --outdir dist -Csetup-args=-Dcuda=disabled
    else
        (build_platform)
    fi
done
ls -l dist
