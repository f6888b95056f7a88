# shellcheck shell=bash
# How release files are compiled. Sourced from the repository's root.

glibc=2.17
# Zig links against any release of glibc, for any architecture, and brings its own unwinder.
linker=(cargo-zigbuild==0.24.1 ziglang==0.17.1)
# shellcheck disable=SC2034
simulator=(--package gpufrac-sim-cuda --package gpufrac-sim-nvml)
target_dir=$(realpath -m "${CARGO_TARGET_DIR:-target}")
linker_dir=$target_dir/release-tools

# built ARCH: prints the folder of that build's files.
built() {
    echo "$target_dir/$1-unknown-linux-gnu/release"
}

# build ARCH CARGO-FLAGS...
build() {
    local settings=() package
    # Saves minutes where the files are only tested.
    if [[ ${GPUFRAC_QUICK_BUILD:-} ]]; then
        for package in '"*"' gpufrac gpufrac-daemon; do
            settings+=(--config "profile.release.package.$package.opt-level=0")
        done
    fi
    [[ -d $linker_dir ]] || python3 -m venv "$linker_dir"
    "$linker_dir/bin/python" -m pip install --quiet --disable-pip-version-check "${linker[@]}"
    PATH=$linker_dir/bin:$PATH cargo zigbuild --locked "${settings[@]}" \
        --target "$1-unknown-linux-gnu.$glibc" --release "${@:2}"
}

# Never a quick build: the shim that is tested is the one that is released. To stay under
# 2 MiB it is optimised as a whole, and the crates that no launch or allocation runs are kept small.
build_shim() {
    GPUFRAC_QUICK_BUILD='' CARGO_PROFILE_RELEASE_LTO=true build "$1" --package gpufrac-shim \
        --config 'profile.release.package.gpufrac-settings.opt-level="s"' \
        --config 'profile.release.package.gpufrac-policy.opt-level="s"'
    scripts/check-shim "$(built "$1")/libgpufrac.so"
}
