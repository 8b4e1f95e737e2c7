# Runs a command in mount and PID namespaces of its own, with the directory $1
# at /var/cache, and removes that directory afterwards.
#
# Descriptor 3 is a pipe from hutch. When it closes, however hutch ended, the
# namespaces end, and with them every process and mount that the command made.
# Descriptor 4, a lock, stays open until the directory is gone.
scratch=$1
shift

init='
trap "exit 143" TERM
mount --bind "$1" /var/cache || exit
shift
"$@" 3<&- &
job=$!
{ read -r _ <&3; kill -TERM $$; } &
wait $job
'

umask 022
# A service manager signals every process at once; this one must stay to clean up.
trap : TERM
rm -rf --one-file-system "$scratch/work" &&
    mkdir -m 755 "$scratch/work" &&
    unshare --mount --pid --fork --kill-child sh -c "$init" init "$scratch" "$@" 4<&-
status=$?
rm -rf --one-file-system "$scratch"
exit $status
