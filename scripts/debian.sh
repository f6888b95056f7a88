# shellcheck shell=bash
# Fetching Debian's packages without installing them. The cluster tests source this.

# shellcheck disable=SC1091
own_release=$(source /etc/os-release && echo "${VERSION_CODENAME:-}")

# Usage: private_apt FOLDER RELEASE...
# Sets `apt_options` for an apt that keeps its files in FOLDER, and knows those releases alone.
private_apt() {
    local apt=$1 mirror release
    shift
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $own_release" | sed -n 1p)
    [[ $mirror ]] || fail "apt has no source for Debian $own_release"
    mkdir -p "$apt"/{lists,cache/archives}/partial
    for release; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main"
    done | sort -u >"$apt/sources.list"
    apt_options=(-qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$apt/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$apt/cache"
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User=root)
    apt-get "${apt_options[@]}" update
}
