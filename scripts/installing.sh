# For the scripts that install the tests' programs, each into a folder of its own under $folder.

from_debian() { # PREFIX COMPONENT PACKAGE/RELEASE...: only unpacked, from the machine's own mirror
    local apt=$1/apt mirror release
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $(own_release)" | sed -n 1p)
    mkdir -p "$apt/lists/partial"
    for release in $(printf '%s\n' "${@:3}" | cut -d/ -f2 | sort -u); do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release $2"
    done >"$apt/sources"
    local options=(-qq -o "Dir::Etc::SourceList=$apt/sources" -o "Dir::Etc::SourceParts=/dev/null"
        -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o "APT::Sandbox::User=$(id -un)"
        -o Acquire::Languages=none -o Acquire::GzipIndexes=false -o APT::Update::Error-Mode=any)
    apt-get "${options[@]}" update
    (cd "$apt" && apt-get "${options[@]}" download "${@:3}")
    for package in "$apt"/*.deb; do dpkg-deb --extract "$package" "$1"; done
    rm -rf "$apt"
}

own_release() (. /etc/os-release && echo "$VERSION_CODENAME")

started=()
install() { # NAME FUNCTION ARGUMENT...: in the background, so that one downloads while another unpacks
    local prefix=$folder/$1 wanted="${packages:-} ${*:3}"
    [ "$(cat "$prefix/installed" 2>/dev/null)" != "$wanted" ] || return 0
    echo "${0##*/}: installing $1"
    (
        rm -rf "$prefix"
        "$2" "$prefix" "${@:3}"
        echo "$wanted" >"$prefix/installed"
    ) &
    started+=($!)
}

finish() {
    local status=0 pid
    for pid in "${started[@]}"; do wait "$pid" || status=1; done
    return $status
}
