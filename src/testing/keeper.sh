# Owns one throwaway Postgres: its folder, its processes and its shared memory.
# $1 is the binaries' folder and $2 the preferred parent folder. Each line of input
# is a request and gets one line of reply. Input ends when the owner does, however
# it dies, and then everything is removed.

bin=$1 dir='' pid=''

# The signal is repeated because a server that has only just started ignores it.
stop() {
    while [ -n "$pid" ] && kill -s "$1" "$pid"; do
        kill -s CONT "$pid"
        sleep 0.02
    done
    pid=''
}

clean_up() {
    trap '' HUP INT PIPE TERM
    stop QUIT
    [ -n "$dir" ] || return
    # Only a server that was killed outright leaves this file, and the segment that it names.
    segment=$(awk 'NR == 7 { print $2 }' "$dir/data/postmaster.pid")
    [ -z "$segment" ] || ipcrm -m "$segment"
    rm -rf "$dir"
}

trap clean_up EXIT
trap exit HUP INT PIPE TERM

dir=$(mktemp -d "$2/pgfleet-XXXXXXXX" || mktemp -d /tmp/pgfleet-XXXXXXXX) || exit
printf '%s\n' "$dir"

while read -r request argument; do
    case $request in
    init)
        "$bin/initdb" --pgdata="$dir/data" --username=postgres --pwfile="$dir/password" \
            --auth=password --encoding=UTF8 --locale=C --no-sync </dev/null >"$dir/log" 2>&1
        ;;
    start)
        "$bin/postgres" -D "$dir/data" -p "$argument" </dev/null >>"$dir/log" 2>&1 &
        pid=$!
        echo "$pid"
        continue
        ;;
    # Some shells reap a dead child only while they wait for another, hence the subshell.
    alive) (:) && kill -0 "$pid" ;;
    stop) stop "$argument" ;;
    esac
    echo $?
done
