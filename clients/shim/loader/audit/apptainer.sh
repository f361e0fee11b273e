# Apptainer hands LD_AUDIT to the container, but not the files that it names. So the audit module starts
# Apptainer through this script, which adds the mounts: sh apptainer.sh PROGRAM ARGUMENT...
#
# APPTAINER_BIND in the login script would reach only that way in, and would stop every build and every
# writable image, where a folder to mount on cannot be made.
#
# Its own variables begin with _, so as not to change one that the container inherits.

# Sets _command, its _command_place among the arguments, and what its flags ask for.
read_arguments() {
    _place=0 _command='' _is_value='' _is_writable='' _is_clean='' _wants_gpus='' _is_prepared=''
    case ${APPTAINER_WRITABLE-}${SINGULARITY_WRITABLE-} in *[1Tt]*) _is_writable=1 ;; esac
    case ${APPTAINER_CLEANENV-}${APPTAINER_CONTAINALL-}${APPTAINER_COMPAT-} in *[1Tt]*) _is_clean=1 ;; esac
    case ${SINGULARITY_CLEANENV-}${SINGULARITY_CONTAINALL-}${SINGULARITY_COMPAT-} in *[1Tt]*) _is_clean=1 ;; esac
    for _word; do
        _place=$((_place + 1))
        case $_word in *LD_AUDIT=*libgpuquota-audit.so*) _is_prepared=1 ;; esac # by `integrate docker`
        if [ "$_is_value" ]; then
            _is_value=''
        elif [ "$_command" ]; then
            read_flag || break
        else
            case $_word in
                -c | --config) _is_value=1 ;;
                -* | instance) ;;
                *) _command=$_word _command_place=$_place ;;
            esac
        fi
    done
}

# Fails at the image. What follows that is the container's own command.
read_flag() {
    case $_word in
        --writable | --writable=true) _is_writable=1 ;;
        --cleanenv | --containall | --compat | --oci) _is_clean=1 ;;
        --nv | --nvccli) _wants_gpus=1 ;;
        --*=*) ;;
        --add-caps | --app | --apply-cgroups | --authfile | --bind | --blkio-* | --cdi-dirs | --cpu* | --cwd | \
            --device | --dmtcp-* | --dns | --docker-host | --drop-caps | --env | --env-file | --fusemount | \
            --home | --hostname | --memory* | --mount | --netns-path | --network* | --no-mount | --overlay | \
            --pem-path | --pid-file | --pids-limit | --pwd | --scratch | --security | --shell | --workdir)
            _is_value=1 ;;
        --*) ;;
        -*) # letters run together, up to the first that takes a value
            _switches=${_word%%[BHoSsW]*}
            case $_switches in *w*) _is_writable=1 ;; esac
            case $_switches in *[eC]*) _is_clean=1 ;; esac
            case ${_word#"$_switches"} in ?) _is_value=1 ;; esac
            ;;
        *) return 1 ;;
    esac
}

drop_module() {
    _rest=$LD_AUDIT: LD_AUDIT=''
    while [ "$_rest" ]; do
        _word=${_rest%%:*} _rest=${_rest#*:}
        case $_word in '' | */libgpuquota-audit.so) ;; *) LD_AUDIT=${LD_AUDIT:+$LD_AUDIT:}$_word ;; esac
    done
    [ "$LD_AUDIT" ] || unset LD_AUDIT
}

# Sets _folder as quota/folder.py does. A user's own broker starts here: its Python is not in the container.
find_broker() {
    if [ "${GPUQUOTA_DIR-}" ]; then
        case $GPUQUOTA_DIR in /*) ;; *) GPUQUOTA_DIR=$PWD/$GPUQUOTA_DIR ;; esac
        _folder=${GPUQUOTA_DIR%/}
        [ "$_folder" != /run/gpuquota ] && [ -O "$_folder" ] || return
    elif [ -e /run/gpuquota ] || [ -e /etc/gpuquota/config.toml ]; then
        _folder=/run/gpuquota
        export GPUQUOTA_DIR=$_folder
        return
    else
        _folder=/tmp/gpuquota-$(command -p id -u)
    fi
    # If it cannot start, a program that asks for a GPU is told that there is no broker.
    [ ! "${GPUQUOTA_PYTHON-}" ] || "$GPUQUOTA_PYTHON" -P -m gpuquota.broker --detach </dev/null >/dev/null 2>&1
    # Under --fakeroot the uid is another. Naming a folder trusts it.
    [ -L "$_folder" ] || [ ! -O "$_folder" ] || export GPUQUOTA_DIR="$_folder"
}

# Into a container that inherits nothing. Apptainer evaluates these, so one that a shell would change stays out.
pass_variables() {
    _prefix=SINGULARITYENV_
    [ ! "$_program" -ef "${_program%/*}/apptainer" ] || _prefix=APPTAINERENV_
    for _name in LD_AUDIT $(command -p awk 'BEGIN { for (v in ENVIRON) if (v ~ /^GPUQUOTA_[A-Z_]+$/) print v }'); do
        eval "_value=\$$_name; [ ! \"\${$_prefix$_name+set}\" ]" || continue
        case $_value in *[\$\`\\\"]*) ;; *) export "$_prefix$_name=$_value" ;; esac
    done
}

export GPUQUOTA_APPTAINER=0 # or the module would come here again
_lib=${0%/*} _program=$1
shift
read_arguments "$@"

case $_command in
    exec | run | shell | test | start) ;;
    build | inspect | overlay | pull | run-help) _is_writable=1 ;; # they start containers of their own
    *) exec "$_program" "$@" ;;
esac
if [ "$_is_writable$_is_prepared" ]; then
    [ "$_is_prepared" ] || [ ! "$_wants_gpus" ] ||
        echo "gpuquota: this container is NOT capped: gpuquota cannot be mounted in a writable image" >&2
    drop_module
    exec "$_program" "$@"
fi

find_broker
[ ! "$_is_clean" ] || pass_variables

# The mounts go right after the command. What is evaluated holds only names of variables, no user's text.
_head='' _place=0
while [ $((_place += 1)) -le $_command_place ]; do
    eval "_word$_place=\$1"
    _head="$_head \"\$_word$_place\""
    shift
done
for _word in "$_lib" "$_folder"; do
    [ -d "$_word" ] || continue
    case $_word in # older releases have only --bind
        *[,:]*) set -- --mount "type=bind,\"source=$_word\",\"destination=$_word\",ro" "$@" ;;
        *) set -- --bind "$_word:$_word:ro" "$@" ;;
    esac
done
eval "exec \"\$_program\" $_head \"\$@\""
